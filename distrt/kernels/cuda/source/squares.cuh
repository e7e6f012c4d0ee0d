// Products of rows that are sorted into groups. Rows stay where they are, and are read through
// `order`. A block makes one square of results, and each of its eight warps 64 by 32 of those.

constexpr int SIDE = 128, THREADS = 256;
constexpr int UNIT = 16 / sizeof(T);  // the elements of one copy
constexpr int DEPTH = 4 * UNIT;       // the terms of each sum that one step takes

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define IS_AMPERE true
#else
#define IS_AMPERE false
#endif

// Dense rows, all of them or those that `order` lists. The block's part of the result starts at
// `first`, which is a row if the sums run ALONG the rows, and otherwise a column.
template <bool ALONG> struct Operand {
    static constexpr int LINES = ALONG ? SIDE : DEPTH, LENGTH = ALONG ? DEPTH : SIDE;
    // Padded, so that eight lines fall in different memory banks.
    struct alignas(16) Tile { T values[LINES][LENGTH + UNIT]; };

    const T* base;
    const int* order;
    int rows, width, first;

    DEVICE void start_filling(Tile& tile, int depth) const {
        bool is_aligned = IS_AMPERE && width % UNIT == 0 && u64(base) % 16 == 0;
        UNROLLED(turn, LINES * LENGTH / UNIT / THREADS) {
            int unit = turn * THREADS + threadIdx.x;
            int line = unit / (LENGTH / UNIT), at = unit % (LENGTH / UNIT) * UNIT;
            int row = line + (ALONG ? first : depth), column = at + (ALONG ? depth : first);
            bool exists = row < rows && column < width;
            const T* source = base + (exists ? i64(order ? order[row] : row) * width + column : 0);
            T* target = &tile.values[line][at];
#if IS_AMPERE
            if (is_aligned) start_copy(target, source, exists);
#endif
            if (is_aligned) continue;
            for (int i = 0; i < UNIT; ++i)
                target[i] = exists && column + i < width ? source[i] : T(0.f);
        }
    }

    static DEVICE const T& at(const Tile& tile, int place, int term) {
        return ALONG ? tile.values[place][term] : tile.values[term][place];
    }

    // What a lane names so that `load_matrices` gives the 8 by 8 matrix at `place` and `term`.
    static DEVICE const T* line(const Tile& tile, int place, int term) {
        int step = threadIdx.x % 8;
        return ALONG ? &at(tile, place + step, term) : &at(tile, place, term + step);
    }
};

struct Square { Real parts[4][4][4]; };  // part m, n is 16 by 8, laid out as tensor cores have it

DEVICE int warp_row() { return threadIdx.x / WARP / 4 * 64; }
DEVICE int warp_column() { return threadIdx.x / WARP % 4 * 32; }
DEVICE int own_row(int m, int e) { return warp_row() + 16 * m + threadIdx.x % WARP / 4 + e / 2 * 8; }
DEVICE int own_column(int n, int e) { return warp_column() + 8 * n + threadIdx.x % 4 * 2 + e % 2; }

template <class S, class A, class B, class Sums>
DEVICE void add_step(Sums& sums, const typename A::Tile& left, const typename B::Tile& right) {
    if constexpr (sizeof(S) == 2 && IS_AMPERE) {
        int matrix = threadIdx.x % WARP / 8, low = matrix % 2 * 8, high = matrix / 2 * 8;
        UNROLLED(k, DEPTH / 16) {
            unsigned a[4], b[2][4];
            UNROLLED(n, 2) {
                auto line = B::line(right, warp_column() + 16 * n + high, 16 * k + low);
                load_matrices(b[n], line, B::LINES == DEPTH);
            }
            UNROLLED(m, 4) {
                auto line = A::line(left, warp_row() + 16 * m + low, 16 * k + high);
                load_matrices(a, line, A::LINES == DEPTH);
                UNROLLED(n, 4) multiply_add(S(), sums.parts[m][n], a, b[n / 2] + n % 2 * 2);
            }
        }
    } else {
        UNROLLED(k, DEPTH) UNROLLED(m, 4) UNROLLED(n, 4) UNROLLED(e, 4) sums.parts[m][n][e] +=
            Real(A::at(left, own_row(m, e), k)) * Real(B::at(right, own_column(n, e), k));
    }
}

// One pair of tiles is filled while the other is used. Then `write` gets each row, column and sum.
// The sums run from term `start` to before `terms`.
template <class A, class B, class Write>
DEVICE void multiply(A a, B b, int terms, int rows, int columns, Write write, int start = 0) {
    __shared__ typename A::Tile left[2];
    __shared__ typename B::Tile right[2];
    Square sums{};
    if (terms) a.start_filling(left[0], start), b.start_filling(right[0], start);
    for (int depth = start, turn = 0; depth < terms; turn ^= 1) {
#if IS_AMPERE
        finish_copies();
#endif
        __syncthreads();
        if ((depth += DEPTH) < terms)
            a.start_filling(left[turn ^ 1], depth), b.start_filling(right[turn ^ 1], depth);
        if (a.first + warp_row() < rows && b.first + warp_column() < columns)
            add_step<T, A, B>(sums, left[turn], right[turn]);
    }
    UNROLLED(m, 4) UNROLLED(n, 4) UNROLLED(e, 4) {
        int row = a.first + own_row(m, e), column = b.first + own_column(n, e);
        if (row < rows && column < columns) write(row, column, sums.parts[m][n][e]);
    }
}

DEVICE int tiles_in(i64 size) { return (size + SIDE - 1) / SIDE; }

// Group g has the tiles of rows from number starts[g] / SIDE + g on, which are always enough.
// `matrix(group, first)` gives a group's matrix as an operand.
template <class S, class Matrix>
DEVICE void grouped(S* y, const T* x, const int* order, const int* starts, int count, int depth,
                    int columns, Matrix matrix) {
    int tile = blockIdx.x / tiles_in(columns), column = blockIdx.x % tiles_in(columns) * SIDE;
    int group = 0;
    for (int past = count + 1; past - group > 1;) {
        int middle = (group + past) / 2;
        if (starts[middle] / SIDE + middle <= tile) group = middle;
        else past = middle;
    }
    int start = starts[group], rows = starts[group + 1] - start;
    int first = (tile - start / SIDE - group) * SIDE;
    if (first >= rows) return;
    const int* members = order + start;
    Operand<true> a{x, members, rows, depth, first};
    multiply(a, matrix(group, column), group < count ? depth : 0, rows, columns,
             [=](int i, int j, Real sum) { y[i64(members[i]) * columns + j] = S(sum); });
}
