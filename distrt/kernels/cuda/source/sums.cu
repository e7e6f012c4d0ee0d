// Sums over the middle axis of [outer, length, inner]. The axis is cut into `parts`, which are
// summed apart and then together. No atomics are used, so every run gives the same bits.

// Where inner is 1: one block for each part of each row.
KERNEL sum_rows(Real* partial, const T* x, i64 length, i64 parts, i64 span) {
    i64 first = blockIdx.x % parts * span, width = length - first < span ? length - first : span;
    x += blockIdx.x / parts * length + first;
    Real total = 0;
    EACH_CHUNK(at, width) {
        Chunk chunk = load(x + at, width - at);
        EACH(i) total += chunk[i];
    }
    total = block_sum(total);
    if (threadIdx.x == 0) partial[blockIdx.x] = total;
}

// One thread for each chunk of columns of each part. Given `normed` and its rows' `moments`,
// each term is multiplied by the standardised value, as a norm's weight gradient needs.
KERNEL sum_columns(Real* partial, const T* x, const T* normed, const Real* moments, i64 outer,
                   i64 length, i64 inner, i64 parts, i64 span) {
    i64 chunks = (inner + CHUNK - 1) / CHUNK, piece = thread_number() / chunks;
    if (piece >= outer * parts) return;
    i64 column = thread_number() % chunks * CHUNK, first = piece % parts * span;
    i64 row = piece / parts * length + first;
    i64 end = row + (length - first < span ? length - first : span);
    Chunk total{};
    for (; row < end; ++row) {
        Chunk chunk = load(x + row * inner + column, inner - column);
        if (normed) {
            Chunk other = load(normed + row * inner + column, inner - column);
            EACH(i) chunk[i] *= (other[i] - moments[2 * row]) * moments[2 * row + 1];
        }
        EACH(i) total[i] += chunk[i];
    }
    store(partial + piece * inner + column, inner - column, total);
}

// A block gives one warp's worth of results, and its warps share the parts out.
KERNEL sum_parts(T* y, const Real* partial, i64 outer, i64 inner, i64 parts, i64 accumulate) {
    __shared__ Real shares[512];
    i64 result = i64(blockIdx.x) * WARP + threadIdx.x % WARP;
    bool wanted = result < outer * inner;
    Total own;
    for (i64 part = threadIdx.x / WARP; wanted && part < parts; part += blockDim.x / WARP)
        own.add(partial[(result / inner * parts + part) * inner + result % inner]);
    Real total = shares[threadIdx.x] = own.sum;
    __syncthreads();
    if (!wanted || threadIdx.x >= WARP) return;
    for (unsigned other = threadIdx.x + WARP; other < blockDim.x; other += WARP)
        total += shares[other];
    y[result] = T(accumulate ? total + Real(y[result]) : total);
}
