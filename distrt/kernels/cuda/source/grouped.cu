// Sorting rows into groups, and their products with dense matrices.

constexpr int WARPS = THREADS / WARP;

// Block g lists the rows of group g in their order, so that sums have the same bits every run.
// The rows of no group come last.
KERNEL sort_rows(int* order, int* starts, const i64* groups, i64 rows, i64 count, int* failure,
                 i64 bad_index) {
    __shared__ int counts[WARPS];
    i64 own = blockIdx.x, span = (rows + THREADS - 1) / THREADS * WARP;
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, before = 0, found = 0;
    auto group_of = [&](i64 row) {
        if (row >= rows) return count + 1;
        if (u64(groups[row]) <= u64(count)) return groups[row];
        fail(failure, bad_index);
        return count;
    };
    for (i64 row = warp * span + lane; row < (warp + 1) * span; row += WARP) {
        i64 group = group_of(row);
        before += group < own;
        found += __popc(__ballot_sync(ALL_LANES, group == own));
    }
    if (lane == 0) counts[warp] = found;
    int place = block_sum(before);  // whose barriers also publish `counts`
    if (threadIdx.x == 0) starts[own] = place;
    if (threadIdx.x == 0 && own == count) starts[count + 1] = rows;
    for (int earlier = 0; earlier < warp; ++earlier) place += counts[earlier];
    for (i64 row = warp * span + lane; row < (warp + 1) * span; row += WARP) {
        bool is_own = group_of(row) == own;
        unsigned lanes = __ballot_sync(ALL_LANES, is_own);
        if (is_own) order[place + __popc(lanes & ((1u << lane) - 1))] = row;
        place += __popc(lanes);
    }
}

KERNEL grouped_plain(U* y, const T* x, const T* matrices, const int* order, const int* starts,
                     i64 count, i64 depth, i64 columns) {
    grouped(y, x, order, starts, count, depth, columns, [=](int group, int first) {
        const T* matrix = matrices + group * depth * columns;
        return Operand<false>{matrix, nullptr, int(depth), int(columns), first};
    });
}

KERNEL grouped_transposed(U* y, const T* x, const T* matrices, const int* order, const int* starts,
                          i64 count, i64 depth, i64 columns) {
    grouped(y, x, order, starts, count, depth, columns, [=](int group, int first) {
        const T* matrix = matrices + group * depth * columns;
        return Operand<true>{matrix, nullptr, int(columns), int(depth), first};
    });
}

KERNEL grouped_outer(U* sums, const T* a, const T* b, const int* order, const int* starts,
                     i64 height, i64 width, i64 accumulate) {
    int across = tiles_in(width), tiles = tiles_in(height) * across;
    int group = blockIdx.x / tiles, tile = blockIdx.x % tiles;
    int start = starts[group], rows = starts[group + 1] - start;
    if (accumulate && !rows) return;
    Operand<false> left{a, order + start, rows, int(height), tile / across * SIDE};
    Operand<false> right{b, order + start, rows, int(width), tile % across * SIDE};
    multiply(left, right, rows, height, width, [=](int i, int j, Real sum) {
        U* total = sums + (group * height + i) * width + j;
        *total = U(accumulate ? Real(*total) + sum : sum);
    });
}
