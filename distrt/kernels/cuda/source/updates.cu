// The optimizers, each one pass over flat arrays.

DEVICE Chunk decayed_gradient(const T* grad, i64 count, Chunk weight, Real scale, Real decay) {
    Chunk chunk = load(grad, count);
    EACH(i) chunk[i] = decay ? chunk[i] * scale + decay * weight[i] : chunk[i] * scale;
    return chunk;
}

KERNEL sgd(T* weight, const T* grad, T* velocity, i64 nesterov, i64 size, double scale,
           double decay, double momentum, double lr) {
    i64 at = thread_number() * CHUNK, count = size - at;
    if (count <= 0) return;
    Chunk w = load(weight + at, count), g = decayed_gradient(grad + at, count, w, scale, decay);
    if (velocity) {
        Chunk v = load(velocity + at, count);
        EACH(i) {
            v[i] = g[i] + Real(momentum) * v[i];
            g[i] = nesterov ? g[i] + Real(momentum) * v[i] : v[i];
        }
        store(velocity + at, count, v);
    }
    EACH(i) w[i] -= Real(lr) * g[i];
    store(weight + at, count, w);
}

// `pace` and `correction` hold the step's two bias corrections, and `shrink` is AdamW's decay.
KERNEL adam(T* weight, const T* grad, T* mean, T* square, i64 size, double scale, double decay,
            double shrink, double mean_rate, double square_rate, double pace, double correction,
            double eps) {
    i64 at = thread_number() * CHUNK, count = size - at;
    if (count <= 0) return;
    Chunk w = load(weight + at, count), g = decayed_gradient(grad + at, count, w, scale, decay);
    Chunk m = load(mean + at, count), v = load(square + at, count);
    EACH(i) {
        m[i] += Real(mean_rate) * (g[i] - m[i]);
        v[i] += Real(square_rate) * (g[i] * g[i] - v[i]);
        Real spread = sqrt(v[i]) * Real(correction) + Real(eps);
        w[i] = w[i] * Real(shrink) - Real(pace) * m[i] / spread;
    }
    store(mean + at, count, m);
    store(square + at, count, v);
    store(weight + at, count, w);
}

// In double, whose range holds the square of any float.
KERNEL sum_squares(double* partial, const T* x, i64 size) {
    double total = 0;
    for (i64 at = thread_number() * CHUNK; at < size; at += i64(gridDim.x) * blockDim.x * CHUNK) {
        Chunk chunk = load(x + at, size - at);
        EACH(i) total += double(chunk[i]) * double(chunk[i]);
    }
    total = block_sum(total);
    if (threadIdx.x == 0) partial[blockIdx.x] = total;
}
