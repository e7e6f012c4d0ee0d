// Rows of a dense [size, width] table, read and added to by index.

DEVICE i64 from_start(i64 index, i64 size) { return index < 0 ? index + size : index; }

KERNEL take(T* y, const T* table, const i64* indices, i64 count, i64 size, i64 width, i64 lowest,
            int* failure, i64 bad_index) {
    i64 chunks = (width + CHUNK - 1) / CHUNK, row = thread_number() / chunks;
    if (row >= count) return;
    i64 index = indices[row], column = thread_number() % chunks * CHUNK;
    Chunk chunk{};
    if (index < lowest || index >= size) fail(failure, bad_index);
    else chunk = load(table + from_start(index, size) * width + column, width - column);
    store(y + row * width + column, width - column, chunk);
}

// A block is one warp, with some columns of one row of `values`. The first row with each index
// adds up all rows that have it, in order: unlike atomics, that gives the same bits every run.
KERNEL take_grad(T* table, const T* values, const i64* indices, i64 count, i64 size, i64 width,
                 int* failure, i64 bad_index) {
    i64 own = blockIdx.x % count, index = from_start(indices[own], size);
    if (index < 0 || index >= size) return fail(failure, bad_index);
    i64 column = (blockIdx.x / count * WARP + threadIdx.x) * CHUNK;
    Chunk total = load(table + index * width + column, width - column);
    Total sums[CHUNK];
    for (i64 first = 0; first < count; first += WARP) {
        i64 other = first + threadIdx.x;
        bool same = other < count && from_start(indices[other], size) == index;
        for (unsigned lanes = __ballot_sync(ALL_LANES, same); lanes; lanes &= lanes - 1) {
            i64 row = first + __ffs(lanes) - 1;
            if (row < own) return;
            Chunk chunk = load(values + row * width + column, width - column);
            EACH(i) sums[i].add(chunk[i]);
        }
    }
    EACH(i) total[i] += sums[i].sum;
    store(table + index * width + column, width - column, total);
}
