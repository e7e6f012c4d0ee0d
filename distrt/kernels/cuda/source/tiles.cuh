// Products on tensor cores between rows that a warp keeps in registers and rows that pass through
// shared memory. Each row has DIM elements of a half type.

// Rows that are too long for one warp's registers are cut into slices, each with its own warps.
constexpr int SLICES = DIM > 128 ? 2 : 1, SLICE = DIM / SLICES, SLICE_THREADS = 128;
constexpr int KEPT = 64, THREADS = SLICES * SLICE_THREADS;  // a block's rows, 16 to a warp
constexpr int TILE = DIM > 128 ? 16 : DIM > 80 ? 32 : 64;   // so that four tiles fit in 48 KiB
constexpr int PITCH = DIM + 8;  // so that eight rows fall in different memory banks

// One head of an operand.
struct Rows {
    const T* base;
    i64 stride;
    int count;
};

struct alignas(16) Tile { T values[TILE][PITCH]; };
struct Held { unsigned pairs[SLICE / 16][4]; };  // a warp's 16 rows, as the left side of products

// A warp's 16 rows of results. Element `e` of part `n` is at `own_row(e)` and `own_column(n, e)`.
template <int COLUMNS> struct Sums { float parts[COLUMNS / 8][4]; };

DEVICE int slice_column() { return SLICES > 1 ? threadIdx.x / SLICE_THREADS * SLICE : 0; }
DEVICE unsigned slice_thread() { return SLICES > 1 ? threadIdx.x % SLICE_THREADS : threadIdx.x; }
DEVICE int warp_row() { return slice_thread() / WARP * 16; }
DEVICE int own_row(int e) { return warp_row() + threadIdx.x % WARP / 4 + e / 2 * 8; }
DEVICE int own_column(int n, int e) { return n * 8 + threadIdx.x % 4 * 2 + e % 2; }

DEVICE float of_pair(unsigned pair, int e) {
    T value;
    value.bits = pair >> 16 * e;
    return value;
}

// Four neighbouring lanes share each row.
template <class Combine> DEVICE float across_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

DEVICE float row_sum(float value) {
    return across_row(value, [](float a, float b) { return a + b; });
}

// Adds the other slice's terms to a thread's own. Every thread of the block must call this.
template <int COUNT> DEVICE void join_slices(float* terms) {
    if constexpr (SLICES > 1) {
        __shared__ float offered[COUNT][THREADS];
        __syncthreads();  // an earlier call may still be reading
        UNROLLED(i, COUNT) offered[i][threadIdx.x] = terms[i];
        __syncthreads();
        UNROLLED(i, COUNT) terms[i] += offered[i][threadIdx.x ^ SLICE_THREADS];
    }
}

DEVICE Held hold(Rows rows, int first) {
    Held held;
    UNROLLED(k, SLICE / 16) UNROLLED(r, 4) {
        int row = first + own_row(r % 2 * 2);
        int column = slice_column() + own_column(2 * k + r / 2, 0);
        const T* at = rows.base + row * rows.stride + column;
        held.pairs[k][r] = row < rows.count ? *reinterpret_cast<const unsigned*>(at) : 0;
    }
    return held;
}

DEVICE void start_filling(Tile& tile, Rows rows, int first) {
    static_assert(TILE * DIM / CHUNK % THREADS == 0, "every thread copies as much");
    UNROLLED(turn, TILE * DIM / CHUNK / THREADS) {
        int chunk = turn * THREADS + threadIdx.x;
        int row = chunk / (DIM / CHUNK), column = chunk % (DIM / CHUNK) * CHUNK;
        bool exists = first + row < rows.count;
        const T* at = rows.base + (exists ? first + row : 0) * rows.stride + column;
        start_copy(&tile.values[row][column], at, exists);
    }
}

// Passes rows `first` to `end` through two stages, so that one is filled while the other is used.
// `use` gets the stage, and the number of each SPAN-th row.
template <int SPAN, class Stage, class Fill, class Use>
DEVICE void pass_through(Stage* stages, int first, int end, Fill fill, Use use) {
    if (first < end) fill(stages[0], first);
    for (int turn = 0; first < end; first += TILE, turn ^= 1) {
        finish_copies();
        __syncthreads();
        if (first + TILE < end) fill(stages[turn ^ 1], first + TILE);
        UNROLLED(part, TILE / SPAN) use(stages[turn], first + part * SPAN, part * SPAN);
    }
}

// held @ tile[at : at + SPAN].T
template <int SPAN> DEVICE Sums<SPAN> dots(const Held& held, const Tile& tile, int at) {
    Sums<SPAN> sums{};
    int lane = threadIdx.x % WARP, row = at + lane / 16 * 8 + lane % 8;
    int column = slice_column() + lane / 8 % 2 * 8;
    UNROLLED(k, SLICE / 16) UNROLLED(n, SPAN / 16) {
        unsigned b[4];
        load_matrices(b, &tile.values[row + 16 * n][column + 16 * k], false);
        multiply_add(T(), sums.parts[2 * n], held.pairs[k], b);
        multiply_add(T(), sums.parts[2 * n + 1], held.pairs[k], b + 2);
    }
    join_slices<SPAN / 2>(reinterpret_cast<float*>(sums.parts));
    return sums;
}

// total += weights @ tile[at : at + SPAN]
template <int SPAN>
DEVICE void add_weighted(Sums<SLICE>& total, const Sums<SPAN>& weights, const Tile& tile, int at) {
    int lane = threadIdx.x % WARP, row = at + lane % 16, column = slice_column() + lane / 16 * 8;
    UNROLLED(k, SPAN / 16) {
        unsigned a[4], b[4];
        UNROLLED(r, 4) {
            const float* pair = weights.parts[2 * k + r / 2] + r % 2 * 2;
            a[r] = as_pair(T(), pair[0], pair[1]);
        }
        UNROLLED(n, SLICE / 16) {
            load_matrices(b, &tile.values[row + 16 * k][column + 16 * n], true);
            multiply_add(T(), total.parts[2 * n], a, b);
            multiply_add(T(), total.parts[2 * n + 1], a, b + 2);
        }
    }
}
