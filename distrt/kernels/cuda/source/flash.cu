// Attention that never stores its scores (FlashAttention-2, Dao 2023), for half types. A block
// keeps some rows of one side, queries or keys, and passes the other side by. With the loader's
// OPTION it drops weights, and without it the kernels spend no registers on that.

#define FLASH_KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

constexpr bool DROPS = OPTION;
// Rows of a tile that each kernel takes at a time. More would cost too many registers.
constexpr int QUERIES_SPAN = TILE < 32 ? TILE : 32, FORWARD_SPAN = DROPS ? QUERIES_SPAN : TILE;
constexpr int KEYS_SPAN = DROPS && DIM > 80 ? 16 : QUERIES_SPAN;
constexpr bool WARPS_SKIP = SLICES == 1;  // what a causal mask hides; slices meet at barriers
constexpr int HEADS_TOGETHER = 48;  // their blocks are neighbours, and share the cache

enum Operand { QUERY, KEY, VALUE, SLOPE, OUTPUT, MASK };

struct Problem {
    i64 heads, queries, keys, causal, strides[6][4];
    double scale;
};

// What the keys' gradients need of a query: its weights are `Share::weight(score, shift) * factor`,
// and `mean` is the mean of their own gradient under them. `distance` is that of `Draws`.
struct alignas(16) Summary {
    float shift, factor, mean;
    unsigned distance;
};

struct KeyStage { Tile keys, values; };
struct QueryStage {
    Tile queries, slopes;
    Summary summaries[TILE];
};

// The head, and the first of the rows, that this block keeps.
struct Share {
    const Problem& problem;
    bool keeps_keys;
    int length, first;
    i64 head;
    Rows mask;
    float rate;  // from scores to powers of two

    // With a causal mask, late queries and early keys have the most to do, so they start first.
    DEVICE Share(const Problem& problem, bool keeps_keys, const T* terms)
        : problem(problem), keeps_keys(keeps_keys) {
        length = keeps_keys ? problem.keys : problem.queries;
        unsigned tiles = (length + KEPT - 1) / KEPT, within = blockIdx.x % (tiles * HEADS_TOGETHER);
        unsigned before = (blockIdx.x - within) / tiles, left = gridDim.x / tiles - before;
        unsigned together = left < HEADS_TOGETHER ? left : HEADS_TOGETHER, tile = within / together;
        head = before + within % together, first = (keeps_keys ? tile : tiles - 1 - tile) * KEPT;
        mask = rows(terms, MASK);
        rate = terms ? LOG2_E : LOG2_E * float(problem.scale);
    }

    DEVICE Rows rows(const T* base, Operand which) const {
        const i64* strides = problem.strides[which];
        unsigned heads = problem.heads, own = head;  // 32 bits divide much faster
        if (base) base += own / heads * strides[0] + own % heads * strides[1];
        int count = which == KEY || which == VALUE ? problem.keys : problem.queries;
        return {base, strides[2], count};
    }

    // Calls `use(stage, key, row)` for each span of keys that this warp's queries can see.
    template <int SPAN, class Use>
    DEVICE void pass_keys(KeyStage* stages, const T* k, const T* v, Use use) const {
        Rows keys = rows(k, KEY), values = rows(v, VALUE);
        int end = problem.causal && first + KEPT < problem.keys ? first + KEPT : problem.keys;
        auto fill = [&](KeyStage& stage, int key) {
            start_filling(stage.keys, keys, key);
            start_filling(stage.values, values, key);
        };
        pass_through<SPAN>(stages, 0, end, fill, [&](const KeyStage& stage, int key, int row) {
            if (!WARPS_SKIP || !problem.causal || key < first + warp_row() + 16)
                use(stage, key, row);
        });
    }

    // Against the other side's rows from `other` on. Without a mask, `rate` does the scaling.
    template <int SPAN>
    DEVICE Sums<SPAN> scores(const Held& held, const Tile& tile, int other, int row) const {
        Sums<SPAN> sums = dots<SPAN>(held, tile, row);
        int end = keeps_keys ? problem.queries : problem.keys;
        auto each = [&](auto change) {
            UNROLLED(n, SPAN / 8) UNROLLED(e, 4) {
                int own = first + own_row(e), far = other + own_column(n, e);
                bool exists = own < length && far < end;
                change(sums.parts[n][e], keeps_keys ? far : own, keeps_keys ? own : far, exists);
            }
        };
        if (mask.base) each([&](float& score, int query, int key, bool exists) {
            const T* term = mask.base + query * mask.stride + key * problem.strides[MASK][3];
            if (exists) score = score * float(problem.scale) + float(*term);
        });
        bool on_diagonal = problem.causal && unsigned(other - first) < KEPT;
        if (!on_diagonal && other + SPAN <= end) return sums;
        each([&](float& score, int query, int key, bool exists) {
            if (!exists || (problem.causal && key > query)) score = minus_infinity();
        });
        return sums;
    }

    // The difference comes first, since a mask's terms may be as large as the type allows.
    DEVICE float weight(float score, float shift) const {
        return power_of_two((score - shift) * rate);
    }

    // `factors` has one for each of a lane's two rows.
    DEVICE void write(T* dense, const Sums<SLICE>& sums, const float (&factors)[2]) const {
        UNROLLED(n, SLICE / 8) UNROLLED(half, 2) {
            int row = first + own_row(2 * half);
            const float *pair = sums.parts[n] + 2 * half, factor = factors[half];
            T* at = dense + (head * length + row) * DIM + slice_column() + own_column(n, 0);
            if (row < length)
                *reinterpret_cast<unsigned*>(at) = as_pair(T(), pair[0] * factor, pair[1] * factor);
        }
    }
};

// Which of one head's weights are kept. A query is known by its distance from the head's first in
// the full batch, where the rows of a micro-batch need not be neighbours.
struct Draws {
    const Dropout& drop;
    const i64* context;
    u64 first_row, first_place, start, query_step;

    DEVICE Draws(const Share& share, const i64* context, const Dropout& drop)
        : drop(drop), context(context) {
        if (!DROPS) return;
        first_row = share.head * share.problem.queries;
        first_place = drop.place(first_row, context);
        query_step = share.problem.keys * GAMMA;
        start = drop.key(context) + first_place * query_step;
    }

    DEVICE unsigned distance(int query) const {
        return DROPS ? drop.place(first_row + query, context) - first_place : 0;
    }

    DEVICE float gain() const { return DROPS ? float(drop.gain) : 1; }

    // The weight of `key + further`. With a constant `further`, neighbours share the products.
    DEVICE bool keeps(unsigned distance, int key, int further) const {
        if (!DROPS) return true;
        return is_kept(start + key * GAMMA + distance * query_step, further, drop.threshold);
    }

    // For a warp that keeps queries: zeros for what is dropped of the span from `key` on.
    template <int SPAN>
    DEVICE void apply(Sums<SPAN>& sums, const unsigned (&distances)[2], int key) const {
        key += own_column(0, 0);
        UNROLLED(n, SPAN / 8) UNROLLED(e, 4)
            if (!keeps(distances[e / 2], key, n * 8 + e % 2)) sums.parts[n][e] = 0;
    }
};

// The softmax of two rows so far. Each lane has the whole row's maximum, and a share of its total.
struct Running {
    float largest[2] = {minus_infinity(), minus_infinity()}, shift[2] = {}, total[2] = {};

    // Turns `scores` into weights, and brings `output` to their shift.
    template <int SPAN>
    DEVICE void take(const Share& share, Sums<SPAN>& scores, Sums<SLICE>& output) {
        UNROLLED(half, 2) {
            float most = largest[half];
            UNROLLED(n, SPAN / 8) UNROLLED(e, 2) most = fmax(most, scores.parts[n][2 * half + e]);
            most = across_row(most, [](float a, float b) { return fmax(a, b); });
            shift[half] = most == minus_infinity() ? 0 : most;
            float decay = share.weight(largest[half], shift[half]);
            largest[half] = most, total[half] *= decay;
            UNROLLED(n, SLICE / 8) UNROLLED(e, 2) output.parts[n][2 * half + e] *= decay;
            UNROLLED(n, SPAN / 8) UNROLLED(e, 2) {
                float& score = scores.parts[n][2 * half + e];
                total[half] += score = share.weight(score, shift[half]);
            }
        }
    }

    // A query that sees no key gives zeros.
    DEVICE float factor(int half) const {
        float whole = row_sum(total[half]);
        return whole == 0 ? 0 : 1 / whole;
    }
};

FLASH_KERNEL flash_forward(T* y, Problem problem, const T* mask, const T* q, const T* k,
                           const T* v, const i64* context, Dropout drop) {
    __shared__ KeyStage stages[2];
    Share share(problem, false, mask);
    Draws draws(share, context, drop);
    unsigned distances[2];
    UNROLLED(half, 2) distances[half] = draws.distance(share.first + own_row(2 * half));
    Held queries = hold(share.rows(q, QUERY), share.first);
    Sums<SLICE> output{};
    Running running;
    share.pass_keys<FORWARD_SPAN>(stages, k, v, [&](const KeyStage& stage, int key, int row) {
        auto weights = share.scores<FORWARD_SPAN>(queries, stage.keys, key, row);
        running.take(share, weights, output);
        draws.apply(weights, distances, key);
        add_weighted(output, weights, stage.values, row);
    });
    share.write(y, output, {running.factor(0) * draws.gain(), running.factor(1) * draws.gain()});
}

// Also gives the queries' summaries.
FLASH_KERNEL flash_queries(T* dq, float* summaries, Problem problem, const T* mask, const T* q,
                           const T* k, const T* v, const T* dy, const T* y, const i64* context,
                           Dropout drop) {
    __shared__ KeyStage stages[2];
    Share share(problem, false, mask);
    Draws draws(share, context, drop);
    unsigned distances[2];
    UNROLLED(half, 2) distances[half] = draws.distance(share.first + own_row(2 * half));
    Held queries = hold(share.rows(q, QUERY), share.first);
    Held slopes = hold(share.rows(dy, SLOPE), share.first);
    Held outputs = hold(share.rows(y, OUTPUT), share.first);
    float means[2] = {}, factors[2];
    UNROLLED(k, SLICE / 16) UNROLLED(r, 4) UNROLLED(e, 2)
        means[r % 2] += of_pair(slopes.pairs[k][r], e) * of_pair(outputs.pairs[k][r], e);
    UNROLLED(half, 2) means[half] = row_sum(means[half]);
    join_slices<2>(means);
    Sums<SLICE> total{};
    Running running;
    share.pass_keys<QUERIES_SPAN>(stages, k, v, [&](const KeyStage& stage, int key, int row) {
        auto weights = share.scores<QUERIES_SPAN>(queries, stage.keys, key, row);
        auto dweights = dots<QUERIES_SPAN>(slopes, stage.values, row);
        running.take(share, weights, total);
        draws.apply(dweights, distances, key);
        UNROLLED(n, QUERIES_SPAN / 8) UNROLLED(e, 4)
            weights.parts[n][e] *= dweights.parts[n][e] * draws.gain() - means[e / 2];
        add_weighted(total, weights, stage.keys, row);
    });
    UNROLLED(half, 2) {
        Summary summary = {running.shift[half], running.factor(half), means[half], distances[half]};
        int query = share.first + own_row(2 * half);
        if (query < share.length && threadIdx.x % 4 == 0 && !slice_column())
            reinterpret_cast<Summary*>(summaries)[share.head * share.length + query] = summary;
        factors[half] = summary.factor * float(problem.scale);
    }
    share.write(dq, total, factors);
}

FLASH_KERNEL flash_keys(T* dk, T* dv, const float* summaries, Problem problem, const T* mask,
                        const T* q, const T* k, const T* v, const T* dy, const i64* context,
                        Dropout drop) {
    __shared__ QueryStage stages[2];
    Share share(problem, true, mask);
    Draws draws(share, context, drop);
    Held keys = hold(share.rows(k, KEY), share.first);
    Held values = hold(share.rows(v, VALUE), share.first);
    Rows queries = share.rows(q, QUERY), slopes = share.rows(dy, SLOPE);
    auto own_summaries = reinterpret_cast<const Summary*>(summaries) + share.head * queries.count;
    Sums<SLICE> key_total{}, value_total{};
    auto fill = [&](QueryStage& stage, int first) {
        start_filling(stage.queries, queries, first);
        start_filling(stage.slopes, slopes, first);
        int query = first + threadIdx.x;
        bool exists = query < queries.count;
        if (threadIdx.x < TILE)
            start_copy(stage.summaries + threadIdx.x, own_summaries + (exists ? query : 0), exists);
    };
    auto use = [&](const QueryStage& stage, int query, int row) {
        if (WARPS_SKIP && problem.causal && query + KEYS_SPAN <= share.first + warp_row()) return;
        auto weights = share.scores<KEYS_SPAN>(keys, stage.queries, query, row);
        auto dscores = dots<KEYS_SPAN>(values, stage.slopes, row);
        UNROLLED(n, KEYS_SPAN / 8) UNROLLED(e, 4) {
            Summary of = stage.summaries[row + own_column(n, e)];
            float weight = share.weight(weights.parts[n][e], of.shift) * of.factor;
            bool kept = draws.keeps(of.distance, share.first + own_row(0), e / 2 * 8);
            weights.parts[n][e] = kept ? weight : 0;
            float dweight = kept ? dscores.parts[n][e] : 0;
            dscores.parts[n][e] = weight * (dweight * draws.gain() - of.mean);
        }
        add_weighted(value_total, weights, stage.slopes, row);
        add_weighted(key_total, dscores, stage.queries, row);
    };
    pass_through<KEYS_SPAN>(stages, problem.causal ? share.first : 0, queries.count, fill, use);
    float scale = problem.scale;
    share.write(dk, key_total, {scale, scale});
    share.write(dv, value_total, {draws.gain(), draws.gain()});
}
