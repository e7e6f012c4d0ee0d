// Reading a stack of stored matrices. DIM is the bits of a code, and U the type of the scales and
// zeros. With a DIM of 0 there are no codes, and `scales` has the weights themselves.

struct Form {
    i64 rows, columns, block_rows, block_columns, is_signed, zero;
    i64 steps[3][3];  // of codes, scales and zeros: between matrices, rows and columns
};

#define STORED const unsigned char *codes, const U *scales, const U *zeros, Form form

struct Stored {
    const unsigned char* codes;
    const U *scales, *zeros;
    Form form;

    template <class S>
    DEVICE const S* at(const S* base, int array, i64 matrix, i64 row, i64 column) const {
        const i64* steps = form.steps[array];
        return base + matrix * steps[0] + row * steps[1] + column * steps[2];
    }

#if DIM
    // A chunk's codes, the first in the lowest bits.
    DEVICE u64 word(i64 matrix, int row, int column, int count) const {
        const unsigned char* first = at(codes, 0, matrix, row, column / CHUNK * DIM);
        if (form.steps[0][2] == 1 && count >= CHUNK && u64(first) % DIM == 0) {
            if (DIM == 4) return *reinterpret_cast<const unsigned*>(first);
            else return *reinterpret_cast<const u64*>(first);
        }
        u64 bytes = 0;
#pragma unroll
        for (int i = 0; i < DIM; ++i)
            if (i * 8 / DIM < count) bytes |= u64(first[i * form.steps[0][2]]) << 8 * i;
        return bytes;
    }

    DEVICE Chunk unpacked(i64 matrix, int row, int column, int count) const {
        u64 bits = word(matrix, row, column, count);
        int sign = form.is_signed ? 1 << (DIM - 1) : 0;
        unsigned width = form.block_columns, down = unsigned(row) / unsigned(form.block_rows);
        unsigned across = unsigned(column) / width, inside = unsigned(column) % width;
        float scale = 0, zero = form.zero;
        Chunk chunk;
        EACH(i) {
            if (i < count && (i == 0 || inside == 0)) {
                scale = float(*at(scales, 1, matrix, down, across));
                if (zeros) zero = float(*at(zeros, 2, matrix, down, across));
            }
            int code = (int(bits >> DIM * i & ((1 << DIM) - 1)) ^ sign) - sign;
            chunk[i] = i < count ? (float(code) - zero) * scale : 0;
            if (++inside == width) inside = 0, ++across;
        }
        return chunk;
    }
#else
    DEVICE Chunk unpacked(i64 matrix, int row, int column, int count) const {
        return load(at(scales, 1, matrix, row, column), count, form.steps[1][2]);
    }
#endif

    // The weights from a column that is a multiple of CHUNK, rounded to T. Outside, they are zeros.
    DEVICE Chunk chunk(i64 matrix, i64 row, i64 column) const {
        if (row >= form.rows || column >= form.columns) return Chunk{};
        Chunk weights = unpacked(matrix, row, column, form.columns - column);
        EACH(i) weights[i] = Real(T(weights[i]));
        return weights;
    }
};
