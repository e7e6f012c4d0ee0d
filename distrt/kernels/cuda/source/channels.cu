// Batch norm over dense [rows, width] arrays. A thread keeps to one chunk of channels and goes down
// the rows. Sums are taken in parts and then joined, in a fixed order and without atomics.

constexpr int THREADS = 256;

// A block covers `across` chunks, which is a power of two, of `span` rows.
struct Tiling {
    i64 rows, width, across, span;
};

// One thread's share of that. A `count` of 0 or less is past the last channel.
struct Strip {
    i64 part, column, count, first, end, step;
};

DEVICE Strip own_strip(const Tiling& tiling) {
    unsigned across = tiling.across;
    unsigned blocks = (unsigned(tiling.width) + across * CHUNK - 1) / (across * CHUNK);
    Strip strip;
    strip.part = blockIdx.x / blocks, strip.step = blockDim.x / across;
    strip.column = (i64(blockIdx.x % blocks) * across + threadIdx.x % across) * CHUNK;
    strip.count = tiling.width - strip.column;
    i64 start = strip.part * tiling.span, end = start + tiling.span;
    strip.first = start + threadIdx.x / across;
    strip.end = strip.count <= 0 ? 0 : end < tiling.rows ? end : tiling.rows;
    return strip;
}

#define EACH_ROW(row) for (i64 row = strip.first; row < strip.end; row += strip.step)
#define AT(array, row) (array) + (row) * tiling.width + strip.column, strip.count

// The sum of squares is about the mean, and is joined as in Chan, Golub and LeVeque (1979): the
// mean of the squares would lose a variance that is small beside the mean.
struct Spread {
    Real terms;
    Chunk mean, squares;
    DEVICE void add(Spread other) {
        if (other.terms == 0) return;
        Real share = other.terms / (terms + other.terms), weight = terms * share;
        EACH(i) {
            Real gap = other.mean[i] - mean[i];
            mean[i] += gap * share;
            squares[i] += other.squares[i] + gap * (gap * weight);
        }
        terms += other.terms;
    }
};

struct Sums {
    Chunk tilt, shift;
    DEVICE void add(Sums other) { EACH(i) tilt[i] += other.tilt[i], shift[i] += other.shift[i]; }
};

// Join what the threads of each chunk hold. It is true for the one thread that then has the whole.
template <class S> DEVICE bool join_down(S& own, const Tiling& tiling, const Strip& strip) {
    __shared__ S held[THREADS];
    for (unsigned half = blockDim.x / 2; half >= tiling.across; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) held[threadIdx.x] = own;
        __syncthreads();
        if (threadIdx.x < half) own.add(held[threadIdx.x + half]);
    }
    return threadIdx.x < tiling.across && strip.count > 0;
}

DEVICE Chunk factors(Chunk variance, double eps) {
    EACH(i) variance[i] = 1 / sqrt(variance[i] + Real(eps));
    return variance;
}

// Each part gives two rows of `partial`.
KERNEL part_moments(Tiling tiling, Real* partial, const T* x) {
    Strip strip = own_strip(tiling);
    Spread own{};
    EACH_ROW(row) own.add({1, load(AT(x, row)), {}});
    if (!join_down(own, tiling, strip)) return;
    store(AT(partial, 2 * strip.part), own.mean);
    store(AT(partial, 2 * strip.part + 1), own.squares);
}

// Here the tiling's rows are the parts of an earlier one, `of`.
KERNEL whole_moments(Tiling tiling, Tiling of, Real* moments, const Real* partial) {
    Strip strip = own_strip(tiling);
    Spread own{};
    EACH_ROW(part) {
        i64 left = of.rows - part * of.span;
        Real terms = left < of.span ? left : of.span;
        own.add({terms, load(AT(partial, 2 * part)), load(AT(partial, 2 * part + 1))});
    }
    if (!join_down(own, tiling, strip)) return;
    EACH(i) own.squares[i] /= of.rows;
    store(AT(moments, 0), own.mean);
    store(AT(moments, 1), own.squares);
}

KERNEL normalize(Tiling tiling, T* y, const T* x, const Real* moments, const Real* weight,
                 const Real* bias, const T* residual, double eps, i64 relu) {
    Strip strip = own_strip(tiling);
    if (strip.first >= strip.end) return;
    Chunk mean = load(AT(moments, 0)), scale = factors(load(AT(moments, 1)), eps);
    Chunk gain = load(AT(weight, 0)), shift = load(AT(bias, 0));
    EACH(i) scale[i] *= gain[i];
    EACH_ROW(row) {
        Chunk chunk = load(AT(x, row)), other = residual ? load(AT(residual, row)) : Chunk{};
        EACH(i) chunk[i] = (chunk[i] - mean[i]) * scale[i] + shift[i] + other[i];
        if (relu) EACH(i) chunk[i] = chunk[i] < 0 ? 0 : chunk[i];  // NaN stays
        store(AT(y, row), chunk);
    }
}

KERNEL part_sums(Tiling tiling, Real* partial, const T* dy, const T* x, const Real* moments,
                 double eps) {
    Strip strip = own_strip(tiling);
    Chunk mean = load(AT(moments, 0)), factor = factors(load(AT(moments, 1)), eps);
    Sums own{};
    EACH_ROW(row) {
        Chunk slope = load(AT(dy, row)), tilt = load(AT(x, row));
        EACH(i) tilt[i] = (tilt[i] - mean[i]) * factor[i] * slope[i];
        own.add({tilt, slope});
    }
    if (!join_down(own, tiling, strip)) return;
    store(AT(partial, 2 * strip.part), own.tilt);
    store(AT(partial, 2 * strip.part + 1), own.shift);
}

KERNEL whole_sums(Tiling tiling, Real* dweight, Real* dbias, const Real* partial) {
    Strip strip = own_strip(tiling);
    Sums own{};
    EACH_ROW(part) own.add({load(AT(partial, 2 * part)), load(AT(partial, 2 * part + 1))});
    if (!join_down(own, tiling, strip)) return;
    store(AT(dweight, 0), own.tilt);
    store(AT(dbias, 0), own.shift);
}

KERNEL normalize_grad(Tiling tiling, T* dx, const T* dy, const T* x, const Real* moments,
                      const Real* weight, const Real* dweight, const Real* dbias, double eps) {
    Strip strip = own_strip(tiling);
    if (strip.first >= strip.end) return;
    Chunk mean = load(AT(moments, 0)), factor = factors(load(AT(moments, 1)), eps);
    Chunk scale = load(AT(weight, 0)), tilt = load(AT(dweight, 0)), shift = load(AT(dbias, 0));
    Real each = Real(1) / tiling.rows;
    EACH(i) scale[i] *= factor[i], tilt[i] *= factor[i] * each, shift[i] *= each;
    EACH_ROW(row) {
        Chunk slope = load(AT(dy, row)), chunk = load(AT(x, row));
        EACH(i) slope[i] = (slope[i] - (chunk[i] - mean[i]) * tilt[i] - shift[i]) * scale[i];
        store(AT(dx, row), slope);
    }
}

// The replicas have `rows` in all, and the first ones have one more each where that does not divide.
KERNEL pool_moments(Real* moments, const Real* stack, i64 width, i64 replicas, i64 rows) {
    i64 at = thread_number();
    if (at >= width) return;
    Real terms = 0, mean = 0, squares = 0;
    for (i64 replica = 0; replica < replicas; replica++, stack += 2 * width) {
        Real own = rows / replicas + (replica < rows % replicas);
        Real gap = stack[at] - mean, share = own / (terms + own);
        mean += gap * share;
        squares += own * stack[width + at] + gap * (gap * terms * share);
        terms += own;
    }
    moments[at] = mean, moments[width + at] = squares / terms;
}

KERNEL move_moments(Real* new_mean, Real* new_variance, const Real* moments, const Real* mean,
                    const Real* variance, i64 width, double momentum, double correction) {
    i64 at = thread_number();
    if (at >= width) return;
    Real stays = momentum, comes = 1 - momentum;
    new_mean[at] = stays * mean[at] + comes * moments[at];
    new_variance[at] = stays * variance[at] + comes * Real(correction) * moments[width + at];
}
