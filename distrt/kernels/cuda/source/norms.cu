// Layer and RMS norms. One block handles one dense row, and absent weights are null pointers.

// The standardised value is (x - mean) * factor.
struct Moments {
    Real mean, factor;
};

// Two passes, since the mean of the squares loses a variance that is small beside the mean.
DEVICE Moments row_moments(const T* x, i64 width, double eps, i64 center) {
    Real mean = 0, squares = 0;
    if (center) {
        EACH_CHUNK(at, width) {
            Chunk chunk = load(x + at, width - at);
            EACH(i) mean += chunk[i];
        }
        mean = block_sum(mean) / width;
    }
    EACH_CHUNK(at, width) {
        Chunk chunk = load(x + at, width - at, 1, mean);
        EACH(i) squares += (chunk[i] - mean) * (chunk[i] - mean);
    }
    return {mean, 1 / sqrt(block_sum(squares) / width + Real(eps))};
}

DEVICE Chunk standardized(const T* x, i64 at, i64 width, Moments by) {
    Chunk chunk = load(x + at, width - at, 1, by.mean);
    EACH(i) chunk[i] = (chunk[i] - by.mean) * by.factor;
    return chunk;
}

DEVICE Chunk scaled(Chunk chunk, const T* weight, i64 at, i64 width) {
    if (weight) {
        Chunk scale = load(weight + at, width - at);
        EACH(i) chunk[i] *= scale[i];
    }
    return chunk;
}

KERNEL layer_norm(T* y, const T* x, const T* weight, const T* bias, i64 width, double eps,
                  i64 center) {
    x += blockIdx.x * width, y += blockIdx.x * width;
    Moments by = row_moments(x, width, eps, center);
    EACH_CHUNK(at, width) {
        Chunk chunk = scaled(standardized(x, at, width, by), weight, at, width);
        if (bias) {
            Chunk shift = load(bias + at, width - at);
            EACH(i) chunk[i] += shift[i];
        }
        store(y + at, width - at, chunk);
    }
}

KERNEL layer_norm_grad(T* dx, const T* dy, const T* x, const T* weight, i64 width, double eps,
                       i64 center) {
    dx += blockIdx.x * width, dy += blockIdx.x * width, x += blockIdx.x * width;
    Moments by = row_moments(x, width, eps, center);
    Real mean = 0, along = 0;
    EACH_CHUNK(at, width) {
        Chunk slope = scaled(load(dy + at, width - at), weight, at, width);
        Chunk y = standardized(x, at, width, by);
        EACH(i) mean += slope[i], along += slope[i] * y[i];
    }
    mean = center ? block_sum(mean) / width : 0;
    along = block_sum(along) / width;
    EACH_CHUNK(at, width) {
        Chunk slope = scaled(load(dy + at, width - at), weight, at, width);
        Chunk y = standardized(x, at, width, by);
        EACH(i) slope[i] = (slope[i] - y[i] * along - mean) * by.factor;
        store(dx + at, width - at, slope);
    }
}

KERNEL moments(Real* pairs, const T* x, i64 width, double eps, i64 center) {
    Moments by = row_moments(x + blockIdx.x * width, width, eps, center);
    if (threadIdx.x == 0) reinterpret_cast<Moments*>(pairs)[blockIdx.x] = by;
}
