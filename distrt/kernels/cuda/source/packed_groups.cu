// Grouped products with a stack of stored matrices, which are widened into shared memory.

template <bool ALONG> struct StoredOperand : Operand<ALONG> {
    typedef Operand<ALONG> Dense;

    Stored stored;
    int matrix;

    DEVICE void start_filling(typename Dense::Tile& tile, int depth) const {
        constexpr int CHUNKS = Dense::LENGTH / CHUNK;
        for (int number = threadIdx.x; number < Dense::LINES * CHUNKS; number += THREADS) {
            int line = number / CHUNKS, at = number % CHUNKS * CHUNK;
            int row = line + (ALONG ? this->first : depth);
            int column = at + (ALONG ? depth : this->first);
            store(&tile.values[line][at], CHUNK, stored.chunk(matrix, row, column));
        }
    }
};

KERNEL groups_plain(T* y, const T* x, const int* order, const int* starts, i64 count, STORED) {
    Stored stored{codes, scales, zeros, form};
    grouped(y, x, order, starts, count, form.rows, form.columns, [=](int group, int first) {
        return StoredOperand<false>{{nullptr, nullptr, 0, 0, first}, stored, group};
    });
}

KERNEL groups_transposed(T* y, const T* x, const int* order, const int* starts, i64 count, STORED) {
    Stored stored{codes, scales, zeros, form};
    grouped(y, x, order, starts, count, form.columns, form.rows, [=](int group, int first) {
        return StoredOperand<true>{{nullptr, nullptr, 0, 0, first}, stored, group};
    });
}
