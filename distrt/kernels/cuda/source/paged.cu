// Attention over keys and values in pages. Only what a token sees is ever read.

constexpr int PAGE = DIM, THREADS = 256;
constexpr int SLICE = 128;               // the elements of a result that one block gives
constexpr int ACROSS = SLICE / CHUNK;    // the threads that share one value
constexpr int TEAMS = THREADS / ACROSS;  // so many values are read at a time

struct Layout {
    i64 heads, group, dim, value_dim, capacity, page_count;
    // Strides, in elements. Those of the cache are between pages, heads, slots and elements.
    i64 q[4], k[3], v[3], sinks[2], keys[4], values[4], positions, firsts, starts;
};

// The page of a sequence's position, or -1. A step whose link has broken may bring any numbers.
DEVICE i64 page_of(const int* pages, i64 start, i64 position, const Layout& layout) {
    u64 count = layout.page_count, within = u64(position) / PAGE;
    if (u64(start) >= count || within >= count - start) return -1;
    i64 page = pages[start + within];
    return u64(page) < u64(layout.capacity) ? page : -1;
}

DEVICE i64 offset(const i64* steps, i64 page, i64 head, i64 position) {
    return page * steps[0] + head * steps[1] + position % PAGE * steps[2];
}

// A block stores one head of one token.
KERNEL store_in_pages(T* keys, T* values, const T* k, const T* v, const i64* positions,
                      const i64* starts, const int* pages, Layout layout) {
    i64 token = blockIdx.x / layout.heads, head = blockIdx.x % layout.heads;
    i64 position = positions[token * layout.positions];
    if (position < 0) return;
    i64 page = page_of(pages, starts[token * layout.starts], position, layout);
    if (page < 0) return;  // `attend_in_pages` reports it
    keys += offset(layout.keys, page, head, position);
    values += offset(layout.values, page, head, position);
    k += token * layout.k[0] + head * layout.k[1];
    v += token * layout.v[0] + head * layout.v[1];
    for (i64 i = threadIdx.x; i < layout.dim; i += blockDim.x)
        keys[i * layout.keys[3]] = k[i * layout.k[2]];
    for (i64 i = threadIdx.x; i < layout.value_dim; i += blockDim.x)
        values[i * layout.values[3]] = v[i * layout.v[2]];
}

DEVICE Real dot(const T* query, const T* key, const Layout& layout) {
    Real sum = 0;
    for (i64 at = 0; at < layout.dim; at += CHUNK) {
        Chunk left = load(query + at * layout.q[3], layout.dim - at, layout.q[3]);
        Chunk right = load(key + at * layout.keys[3], layout.dim - at, layout.keys[3]);
        EACH(i) sum += left[i] * right[i];
    }
    return sum;
}

// A block gives one slice of one query's result. It takes THREADS positions at a time from the
// first that the token sees, so the order of its sums depends on nothing else.
KERNEL attend_in_pages(T* y, const T* q, const T* sinks, const T* keys, const T* values,
                       const i64* positions, const i64* firsts, const i64* starts, const int* pages,
                       Layout layout, double scale, double cap, int* failure, i64 bad_page) {
    __shared__ Real weights[THREADS], shares[TEAMS][SLICE];
    __shared__ const T* seen[THREADS];  // each position's value, or null
    i64 slices = (layout.value_dim + SLICE - 1) / SLICE, query = blockIdx.x / slices;
    i64 member = query % layout.group, head = query / layout.group % layout.heads;
    i64 token = query / layout.group / layout.heads, slice = blockIdx.x % slices * SLICE;
    i64 first = firsts[token * layout.firsts], last = positions[token * layout.positions];
    i64 start = starts[token * layout.starts];
    bool gives = threadIdx.x < SLICE && slice + threadIdx.x < layout.value_dim;
    y += query * layout.value_dim + slice;
    if (last < 0 || first < 0 || page_of(pages, start, last, layout) < 0) {
        if (last >= 0) fail(failure, bad_page);
        if (gives) y[threadIdx.x] = T(0.f);
        return;
    }
    q += token * layout.q[0] + head * layout.q[1] + member * layout.q[2];

    // `largest` is never minus infinity, whose difference from itself would be NaN.
    Real sink = minus_infinity();
    if (sinks) sink = Real(sinks[head * layout.sinks[0] + member * layout.sinks[1]]);
    Real largest = fmax(sink, Real(-3e38)), total = exp(sink - largest);
    int team = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * CHUNK;
    i64 element = slice + column;
    Chunk sums{};
    for (; first <= last; first += THREADS) {
        i64 position = first + threadIdx.x;
        i64 page = position <= last ? page_of(pages, start, position, layout) : -1;
        Real score = minus_infinity();
        const T* own = nullptr;
        if (page >= 0) {
            own = values + offset(layout.values, page, head, position);
            score = dot(q, keys + offset(layout.keys, page, head, position), layout) * Real(scale);
            if (cap != 0) score = tanh(score / Real(cap)) * Real(cap);
        } else if (position <= last) {
            fail(failure, bad_page);
        }
        // The barriers of the first reduction end the last turn's reading of `weights` and
        // `seen`, and those of the second publish this turn's.
        Real before = largest;
        largest = fmax(largest, block_reduce(score, [](Real a, Real b) { return fmax(a, b); }));
        Real weight = exp(score - largest), fading = exp(before - largest);
        weights[threadIdx.x] = weight, seen[threadIdx.x] = own;
        total = total * fading + block_sum(weight);

        EACH(i) sums[i] *= fading;
        for (int other = team; other < THREADS && element < layout.value_dim; other += TEAMS) {
            if (!seen[other]) continue;
            const T* at = seen[other] + element * layout.values[3];
            Chunk value = load(at, layout.value_dim - element, layout.values[3]);
            EACH(i) sums[i] += weights[other] * value[i];
        }
    }
    EACH(i) shares[team][column + i] = sums[i];
    __syncthreads();
    if (!gives) return;
    Real sum = 0;
    for (int other = 0; other < TEAMS; ++other) sum += shares[other][threadIdx.x];
    y[threadIdx.x] = T(sum / total);
}
