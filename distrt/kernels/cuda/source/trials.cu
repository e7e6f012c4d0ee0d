// Hold a library's convolution against its definition. Operands are -1, 0 or 1, so every sum is
// exact in any order, and a right result has exactly the bits of the sum rounded once.

enum Side { INPUT, WEIGHT, OUTPUT };  // which of the three arrays is the result

KERNEL fill(T* x, i64 count) {
    i64 at = thread_number();
    if (at < count) x[at] = T(Real(int(mix(GAMMA * (at + 1)) % 3) - 1));
}

// Each sample of the result gets a thread, or with `by_blocks` a block.
KERNEL compare(int* differs, Window window, const T* x, Steps xs, const T* w, Steps ws, const T* y,
               Steps ys, i64 side, i64 filters, i64 groups, i64 size, i64 samples, i64 by_blocks) {
    i64 sample = by_blocks ? blockIdx.x : thread_number();
    if (sample >= samples) return;
    // Where there are too many to take all, the first sample is the last element.
    i64 index = samples == size ? sample : size - 1 - i64(mix(GAMMA * sample) % size);
    i64 inputs = window.channels / groups, outputs = filters / groups;  // of one group
    Point own = point_of(index, side == OUTPUT ? window.places
                                : side == INPUT ? window.sizes : window.kernel);
    i64 width = side == OUTPUT ? filters : side == INPUT ? window.channels : inputs;
    i64 first = index / width, second = index % width;

    Point box = side == WEIGHT ? window.places : window.kernel;
    i64 terms = volume(box) * (side == OUTPUT ? inputs : side == INPUT ? outputs : window.batch);
    Real sum = 0;
    for (i64 term = by_blocks ? threadIdx.x : 0; term < terms; term += by_blocks ? blockDim.x : 1) {
        i64 other = term;
        Point point = point_of(other, box), found;
        if (side == OUTPUT && read_by(window, own, point, found))
            sum += Real(x[offset(xs, first, second / outputs * inputs + other, found)]) *
                   Real(w[offset(ws, second, other, point)]);
        i64 filter = second / inputs * outputs + other;
        if (side == INPUT && place_of(window, own, point, found))
            sum += Real(y[offset(ys, first, filter, found)]) *
                   Real(w[offset(ws, filter, second % inputs, point)]);
        if (side == WEIGHT && read_by(window, point, own, found))
            sum += Real(y[offset(ys, other, first, point)]) *
                   Real(x[offset(xs, other, first / outputs * inputs + second, found)]);
    }
    if (by_blocks) sum = block_sum(sum);
    const T* result = side == OUTPUT ? y : side == INPUT ? x : w;
    Steps steps = side == OUTPUT ? ys : side == INPUT ? xs : ws;
    if (Real(result[offset(steps, first, second, own)]) != Real(T(sum))) *differs = 1;
}
