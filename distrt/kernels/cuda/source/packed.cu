// Widening rows of a stored matrix, and its products with a few rows, which read it only once.

constexpr int FEW = 8;     // the rows of x that one warp takes
constexpr int ACROSS = 8;  // the lanes of a warp that lie side by side in `few_plain`

// More rows are taken by neighbouring blocks, which so find each other's weights in the cache.
DEVICE i64 turns_for(i64 count) { return (count + FEW - 1) / FEW; }
DEVICE i64 first_row(i64 count) { return blockIdx.x % turns_for(count) * FEW; }
DEVICE i64 warp_number(i64 count) {
    return (blockIdx.x / turns_for(count) * blockDim.x + threadIdx.x) / WARP;
}

#define EACH_ROW(m) _Pragma("unroll") for (int m = 0; m < FEW; ++m) if (top + m < count)

// Over the lanes that are a multiple of `apart` from this one. Every lane must call it.
DEVICE Real lanes_sum(Real value, int apart) {
    for (int distance = WARP / 2; distance >= apart; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// `height` rows from `first` on, counted through the whole stack. A thread takes one chunk.
KERNEL widen(T* tile, i64 leading, i64 first, i64 height, STORED) {
    Stored stored{codes, scales, zeros, form};
    i64 chunks = (form.columns + CHUNK - 1) / CHUNK;
    i64 line = thread_number() / chunks, column = thread_number() % chunks * CHUNK;
    if (line >= height) return;
    Chunk weights = stored.chunk((first + line) / form.rows, (first + line) % form.rows, column);
    store(tile + line * leading + column, form.columns - column, weights);
}

// y = x @ matrix.T, where a warp takes one row of the matrix.
KERNEL few_transposed(T* y, const T* x, i64 count, STORED) {
    Stored stored{codes, scales, zeros, form};
    i64 top = first_row(count), row = warp_number(count), lane = threadIdx.x % WARP;
    Real sums[FEW] = {};
    for (i64 column = lane * CHUNK; column < form.columns; column += WARP * CHUNK) {
        Chunk weights = stored.chunk(0, row, column);
        EACH_ROW(m) {
            Chunk factors = load(x + (top + m) * form.columns + column, form.columns - column);
            EACH(i) sums[m] += factors[i] * weights[i];
        }
    }
    EACH_ROW(m) {
        Real sum = lanes_sum(sums[m], 1);
        if (lane == 0 && row < form.rows) y[(top + m) * form.rows + row] = T(sum);
    }
}

// Each part of `span` rows gives its share of x @ matrix. A warp takes ACROSS chunks of one part.
KERNEL few_plain(Real* parts, const T* x, i64 count, i64 span, STORED) {
    Stored stored{codes, scales, zeros, form};
    i64 top = first_row(count), warp = warp_number(count), lane = threadIdx.x % WARP;
    i64 strips = (form.columns + ACROSS * CHUNK - 1) / (ACROSS * CHUNK), part = warp / strips;
    i64 column = (warp % strips * ACROSS + lane % ACROSS) * CHUNK, first = part * span;
    i64 end = first + span < form.rows ? first + span : form.rows;
    Chunk sums[FEW] = {};
    for (i64 row = first + lane / ACROSS; row < end; row += WARP / ACROSS) {
        Chunk weights = stored.chunk(0, row, column);
        EACH_ROW(m) {
            Real factor = Real(x[(top + m) * form.rows + row]);
            EACH(i) sums[m][i] += factor * weights[i];
        }
    }
    EACH_ROW(m) {
        EACH(i) sums[m][i] = lanes_sum(sums[m][i], ACROSS);
        i64 place = (part * count + top + m) * form.columns + column;
        if (lane < ACROSS && first < form.rows && column < form.columns)
            store(parts + place, form.columns - column, sums[m]);
    }
}

KERNEL add_parts(T* y, const Real* parts, i64 count, i64 size) {
    i64 place = thread_number();
    if (place >= size) return;
    Real sum = 0;
    for (i64 part = 0; part < count; ++part) sum += parts[part * size + place];
    y[place] = T(sum);
}
