// Layer and RMS norms. One block handles one dense row, and absent weights are null pointers.

// The standardised value is (x - mean) * factor.
struct Moments {
    Real mean, factor;
};

// Two passes, since the mean of the squares loses a variance that is small beside the mean.
DEVICE Moments row_moments(const T* x, i64 width, double eps, i64 center) {
    Real mean = 0;
    Total terms, squares;
    if (center) {
        EACH_CHUNK(at, width) {
            Chunk chunk = load(x + at, width - at);
            Real part = 0;
            EACH(i) part += chunk[i];
            terms.add(part);
        }
        mean = block_sum(terms.sum) / width;
    }
    EACH_CHUNK(at, width) {
        Chunk chunk = load(x + at, width - at, 1, mean);
        Real part = 0;
        EACH(i) part += (chunk[i] - mean) * (chunk[i] - mean);
        squares.add(part);
    }
    return {mean, 1 / sqrt(block_sum(squares.sum) / width + Real(eps))};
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
    Total shifts, tilts;
    EACH_CHUNK(at, width) {
        Chunk slope = scaled(load(dy + at, width - at), weight, at, width);
        Chunk y = standardized(x, at, width, by);
        Real shift = 0, tilt = 0;
        EACH(i) shift += slope[i], tilt += slope[i] * y[i];
        shifts.add(shift), tilts.add(tilt);
    }
    Real mean = center ? block_sum(shifts.sum) / width : 0;
    Real along = block_sum(tilts.sum) / width;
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
