// Products with stored matrices, which are widened into shared memory a square at a time.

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

// Each part of `span` terms, a multiple of DEPTH, gives its share of the product. Neighbouring
// blocks take the same weights. Only half types come here, since others have no tensor cores.
template <bool ALONG>
DEVICE void in_parts(Real* parts, const T* x, int count, int span, Stored stored) {
    int depth = ALONG ? stored.form.columns : stored.form.rows;
    int columns = ALONG ? stored.form.rows : stored.form.columns;
    int row = blockIdx.x % tiles_in(count) * SIDE, square = blockIdx.x / tiles_in(count);
    int column = square % tiles_in(columns) * SIDE, part = square / tiles_in(columns);
    int start = part * span, end = depth - start > span ? start + span : depth;
    Operand<true> a{x, nullptr, count, depth, row};
    StoredOperand<ALONG> b{{nullptr, nullptr, 0, 0, column}, stored, 0};
    parts += i64(part) * count * columns;
    auto write = [=](int i, int j, Real sum) { parts[i64(i) * columns + j] = sum; };
    multiply(a, b, end, count, columns, write, start);
}

KERNEL squares_plain(Real* parts, const T* x, i64 count, i64 span, STORED) {
    Stored stored{codes, scales, zeros, form};
    if constexpr (IS_HALF) in_parts<false>(parts, x, count, span, stored);
}

KERNEL squares_transposed(Real* parts, const T* x, i64 count, i64 span, STORED) {
    Stored stored{codes, scales, zeros, form};
    if constexpr (IS_HALF) in_parts<true>(parts, x, count, span, stored);
}
