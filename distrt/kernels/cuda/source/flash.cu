// Attention on tensor cores that never stores its scores (FlashAttention-2, Dao 2023), for half
// types and heads of DIM elements. A block keeps TILE rows of one side in registers, 16 to a warp,
// and passes the other side through shared memory.

#define FLASH_KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr int TILE = 64, THREADS = 128;
constexpr int SPAN = 32;        // rows of a tile at a time; more would spill registers
constexpr int PITCH = DIM + 8;  // so that eight rows fall in different memory banks

#ifdef __CUDA_ARCH__
#define MMA(type)                                                                              \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                              \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
DEVICE void multiply_add(float16, float* c, const unsigned* a, const unsigned* b) { MMA("f16"); }
DEVICE void multiply_add(bfloat16, float* c, const unsigned* a, const unsigned* b) { MMA("bf16"); }

#define LDMATRIX(form)                                                                         \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"    \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                              \
                 : "r"(unsigned(__cvta_generic_to_shared(row)))                                \
                 : "memory")
DEVICE void load_matrices(unsigned* r, const void* row, bool transposed) {
    if (transposed) LDMATRIX(".trans");
    else LDMATRIX("");
}
#endif

enum Operand { QUERY, KEY, VALUE, SLOPE, MASK };

struct Problem {
    i64 heads, queries, keys, causal, strides[5][4];
};

// What the gradients need of a query: its weights are exp(score - shift) * factor, and `mean` is
// the mean of their own gradient under them.
struct alignas(16) Summary {
    float shift, factor, mean, unused;
};

// One head of an operand.
struct Rows {
    const T* base;
    i64 stride;
    int count;
};

struct alignas(16) Tile { T values[TILE][PITCH]; };
struct Held { unsigned pairs[DIM / 16][4]; };  // a warp's 16 rows, as the left side of products

// A warp's 16 rows of results. Element `e` of part `n` is at `own_row(e)` and `own_column(n, e)`.
template <int COLUMNS> struct Sums { float parts[COLUMNS / 8][4]; };

DEVICE int own_row(int e) { return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + e / 2 * 8; }
DEVICE int own_column(int n, int e) { return n * 8 + threadIdx.x % 4 * 2 + e % 2; }

DEVICE unsigned as_pair(float low, float high) {
    return T(low).bits | unsigned(T(high).bits) << 16;
}

// Four neighbouring lanes share each row.
template <class Combine> DEVICE float across_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

DEVICE float row_sum(float value) {
    return across_row(value, [](float a, float b) { return a + b; });
}

DEVICE Held hold(Rows rows, int first) {
    Held held;
    UNROLLED(k, DIM / 16) UNROLLED(r, 4) {
        int row = first + own_row(r % 2 * 2), column = own_column(2 * k + r / 2, 0);
        const T* at = rows.base + row * rows.stride + column;
        held.pairs[k][r] = row < rows.count ? *reinterpret_cast<const unsigned*>(at) : 0;
    }
    return held;
}

DEVICE void fill(Tile& tile, Rows rows, int first) {
    UNROLLED(turn, TILE * DIM / CHUNK / THREADS) {
        int chunk = turn * THREADS + threadIdx.x;
        int row = chunk / (DIM / CHUNK), column = chunk % (DIM / CHUNK) * CHUNK;
        const T* at = rows.base + (first + row) * rows.stride + column;
        uint4 words = first + row < rows.count ? *reinterpret_cast<const uint4*>(at) : uint4{};
        *reinterpret_cast<uint4*>(&tile.values[row][column]) = words;
    }
}

DEVICE void refill(Tile& one, Rows from_one, Tile& other, Rows from_other, int first) {
    __syncthreads();
    fill(one, from_one, first);
    fill(other, from_other, first);
    __syncthreads();
}

// held @ tile[at : at + SPAN].T
DEVICE Sums<SPAN> dots(const Held& held, const Tile& tile, int at) {
    Sums<SPAN> sums{};
    int lane = threadIdx.x % WARP, row = at + lane / 16 * 8 + lane % 8, column = lane / 8 % 2 * 8;
    UNROLLED(k, DIM / 16) UNROLLED(n, SPAN / 16) {
        unsigned b[4];
        load_matrices(b, &tile.values[row + 16 * n][column + 16 * k], false);
        multiply_add(T(), sums.parts[2 * n], held.pairs[k], b);
        multiply_add(T(), sums.parts[2 * n + 1], held.pairs[k], b + 2);
    }
    return sums;
}

// total += weights @ tile[at : at + SPAN]
DEVICE void add_weighted(Sums<DIM>& total, const Sums<SPAN>& weights, const Tile& tile, int at) {
    int lane = threadIdx.x % WARP, row = at + lane % 16, column = lane / 16 * 8;
    UNROLLED(k, SPAN / 16) {
        unsigned a[4], b[4];
        UNROLLED(r, 4) {
            const float* pair = weights.parts[2 * k + r / 2] + r % 2 * 2;
            a[r] = as_pair(pair[0], pair[1]);
        }
        UNROLLED(n, DIM / 16) {
            load_matrices(b, &tile.values[row + 16 * k][column + 16 * n], true);
            multiply_add(T(), total.parts[2 * n], a, b);
            multiply_add(T(), total.parts[2 * n + 1], a, b + 2);
        }
    }
}

// The head, and the first of the rows, that this block keeps.
struct Share {
    const Problem& problem;
    bool keeps_keys;
    int length, first;
    i64 head;

    // With a causal mask, late queries and early keys have the most to do, so they start first.
    DEVICE Share(const Problem& problem, bool keeps_keys)
        : problem(problem), keeps_keys(keeps_keys) {
        length = keeps_keys ? problem.keys : problem.queries;
        unsigned tiles = (length + TILE - 1) / TILE, tile = blockIdx.x % tiles;
        head = blockIdx.x / tiles, first = (keeps_keys ? tile : tiles - 1 - tile) * TILE;
    }

    DEVICE Rows rows(const T* base, Operand which) const {
        const i64* strides = problem.strides[which];
        if (base) base += head / problem.heads * strides[0] + head % problem.heads * strides[1];
        int count = which == KEY || which == VALUE ? problem.keys : problem.queries;
        return {base, strides[2], count};
    }

    DEVICE int keys_seen() const {
        return problem.causal && first + TILE < problem.keys ? first + TILE : problem.keys;
    }

    // Scaled and masked, against the other side's rows from `other` on.
    DEVICE Sums<SPAN> scores(const Held& held, const Tile& tile, int other, float scale,
                             Rows mask) const {
        Sums<SPAN> sums = dots(held, tile, other % TILE);
        UNROLLED(n, SPAN / 8) UNROLLED(e, 4) sums.parts[n][e] *= scale;
        int end = keeps_keys ? problem.queries : problem.keys;
        bool on_diagonal = problem.causal && other / TILE == first / TILE;
        if (!mask.base && !on_diagonal && other + SPAN <= end) return sums;
        UNROLLED(n, SPAN / 8) UNROLLED(e, 4) {
            int own = first + own_row(e), far = other + own_column(n, e);
            int query = keeps_keys ? far : own, key = keeps_keys ? own : far;
            float& score = sums.parts[n][e];
            if (own >= length || far >= end || (problem.causal && key > query))
                score = minus_infinity();
            else if (mask.base)
                score += float(mask.base[query * mask.stride + key * problem.strides[MASK][3]]);
        }
        return sums;
    }

    DEVICE Summary summary(const float* summaries, int query) const {
        if (query >= problem.queries) return {};
        return reinterpret_cast<const Summary*>(summaries)[head * problem.queries + query];
    }

    DEVICE void write(T* dense, const Sums<DIM>& sums, float factor) const {
        UNROLLED(n, DIM / 8) UNROLLED(half, 2) {
            int row = first + own_row(2 * half);
            const float* pair = sums.parts[n] + 2 * half;
            T* at = dense + (head * length + row) * DIM + own_column(n, 0);
            if (row < length)
                *reinterpret_cast<unsigned*>(at) = as_pair(pair[0] * factor, pair[1] * factor);
        }
    }
};

// The softmax of two rows so far. Each lane has the whole row's maximum, and a share of its total.
struct Running {
    float largest[2] = {minus_infinity(), minus_infinity()}, shift[2] = {}, total[2] = {};

    // Turns `scores` into weights, and brings `output` to their shift.
    DEVICE void take(Sums<SPAN>& scores, Sums<DIM>& output) {
        UNROLLED(half, 2) {
            float most = largest[half];
            UNROLLED(n, SPAN / 8) UNROLLED(e, 2) most = fmax(most, scores.parts[n][2 * half + e]);
            most = across_row(most, [](float a, float b) { return fmax(a, b); });
            shift[half] = most == minus_infinity() ? 0 : most;
            float decay = __expf(largest[half] - shift[half]);
            largest[half] = most, total[half] *= decay;
            UNROLLED(n, DIM / 8) UNROLLED(e, 2) output.parts[n][2 * half + e] *= decay;
            UNROLLED(n, SPAN / 8) UNROLLED(e, 2) {
                float& score = scores.parts[n][2 * half + e];
                total[half] += score = __expf(score - shift[half]);
            }
        }
    }
};

// Gives `y`, or, if `dy` is there, the queries' summaries instead.
FLASH_KERNEL flash_forward(T* y, float* summaries, Problem problem, const T* q, const T* k,
                           const T* v, const T* dy, const T* mask, double scale) {
    __shared__ Tile keys, values;
    Share share(problem, false);
    Held queries = hold(share.rows(q, QUERY), share.first);
    Rows all_keys = share.rows(k, KEY), all_values = share.rows(v, VALUE);
    Rows terms = share.rows(mask, MASK), slopes = share.rows(dy, SLOPE);
    Sums<DIM> output{};
    Running running;
    for (int key = 0; key < share.keys_seen(); key += SPAN) {
        if (key % TILE == 0) refill(keys, all_keys, values, all_values, key);
        Sums<SPAN> weights = share.scores(queries, keys, key, scale, terms);
        running.take(weights, output);
        add_weighted(output, weights, values, key % TILE);
    }
    UNROLLED(half, 2) {
        float total = row_sum(running.total[half]), factor = total == 0 ? 0 : 1 / total, mean = 0;
        int query = share.first + own_row(2 * half);
        bool summarize = dy && query < share.length;
        UNROLLED(n, DIM / 8) UNROLLED(e, 2) {
            float value = output.parts[n][2 * half + e] *= factor;
            if (summarize) mean += value * slopes.base[query * slopes.stride + own_column(n, e)];
        }
        Summary summary = {running.shift[half], factor, row_sum(mean), 0};
        if (summarize && threadIdx.x % 4 == 0)
            reinterpret_cast<Summary*>(summaries)[share.head * share.length + query] = summary;
    }
    if (!dy) share.write(y, output, 1);
}

// Turns a score into its weight, and the weight's gradient into the score's.
DEVICE void differentiate(float& score, float& slope, Summary of) {
    score = __expf(score - of.shift) * of.factor;
    slope = score * (slope - of.mean);
}

FLASH_KERNEL flash_queries(T* dq, const float* summaries, Problem problem, const T* q, const T* k,
                           const T* v, const T* dy, const T* mask, double scale) {
    __shared__ Tile keys, values;
    Share share(problem, false);
    Held queries = hold(share.rows(q, QUERY), share.first);
    Held slopes = hold(share.rows(dy, SLOPE), share.first);
    Rows all_keys = share.rows(k, KEY), all_values = share.rows(v, VALUE);
    Rows terms = share.rows(mask, MASK);
    Summary own[2];
    UNROLLED(half, 2) own[half] = share.summary(summaries, share.first + own_row(2 * half));
    Sums<DIM> total{};
    for (int key = 0; key < share.keys_seen(); key += SPAN) {
        if (key % TILE == 0) refill(keys, all_keys, values, all_values, key);
        Sums<SPAN> scores = share.scores(queries, keys, key, scale, terms);
        Sums<SPAN> dscores = dots(slopes, values, key % TILE);
        UNROLLED(n, SPAN / 8) UNROLLED(e, 4)
            differentiate(scores.parts[n][e], dscores.parts[n][e], own[e / 2]);
        add_weighted(total, dscores, keys, key % TILE);
    }
    share.write(dq, total, scale);
}

FLASH_KERNEL flash_keys(T* dk, T* dv, const float* summaries, Problem problem, const T* q,
                        const T* k, const T* v, const T* dy, const T* mask, double scale) {
    __shared__ Tile queries, slopes;
    Share share(problem, true);
    Held keys = hold(share.rows(k, KEY), share.first);
    Held values = hold(share.rows(v, VALUE), share.first);
    Rows all_queries = share.rows(q, QUERY), all_slopes = share.rows(dy, SLOPE);
    Rows terms = share.rows(mask, MASK);
    Sums<DIM> key_total{}, value_total{};
    for (int query = problem.causal ? share.first : 0; query < problem.queries; query += SPAN) {
        if (query % TILE == 0) refill(queries, all_queries, slopes, all_slopes, query);
        Sums<SPAN> weights = share.scores(keys, queries, query, scale, terms);
        Sums<SPAN> dscores = dots(values, slopes, query % TILE);
        UNROLLED(n, SPAN / 8) UNROLLED(e, 2) {
            Summary of = share.summary(summaries, query + own_column(n, e));
            UNROLLED(half, 2)
                differentiate(weights.parts[n][2 * half + e], dscores.parts[n][2 * half + e], of);
        }
        add_weighted(value_total, weights, slopes, query % TILE);
        add_weighted(key_total, dscores, queries, query % TILE);
    }
    share.write(dk, key_total, scale);
    share.write(dv, value_total, 1);
}
