// Arithmetic, activations and dropout.

enum Operator { ADD, SUBTRACT, MULTIPLY, DIVIDE, NEGATIVE };
enum Activation { NONE, RELU, TANH, SIGMOID, SILU, GELU, GELU_TANH };

constexpr Real ROOT_HALF = 0.7071067811865476, NORMAL_PEAK = 0.3989422804014327;
constexpr Real GELU_SCALE = 0.7978845608028654, GELU_CUBIC = 0.044715, HALF = 0.5;

DEVICE Real sigmoid(Real x) { return reciprocal(1 + exponential(-x)); }
DEVICE Real normal_below(Real x) { return HALF * (1 + erf(x * ROOT_HALF)); }

// (1 + tanh(y)) / 2 is sigmoid(2 y), which is quicker.
DEVICE Real gelu_gate(Real x) { return sigmoid(2 * GELU_SCALE * x * (1 + GELU_CUBIC * x * x)); }

DEVICE Chunk activated(i64 activation, Chunk x) {
    switch (activation) {
        case RELU: EACH(i) x[i] = x[i] < 0 ? 0 : x[i]; break;  // NaN stays
        case TANH: EACH(i) x[i] = tanh(x[i]); break;
        case SIGMOID: EACH(i) x[i] = sigmoid(x[i]); break;
        case SILU: EACH(i) x[i] *= sigmoid(x[i]); break;
        case GELU: EACH(i) x[i] *= normal_below(x[i]); break;
        case GELU_TANH: EACH(i) x[i] *= gelu_gate(x[i]); break;
    }
    return x;
}

DEVICE Real tanh_slope(Real x) {
    Real y = tanh(x);
    return 1 - y * y;
}

DEVICE Real silu_slope(Real x) {
    Real gate = sigmoid(x);
    return gate * (1 + x * (1 - gate));
}

DEVICE Real gelu_slope(Real x) { return normal_below(x) + x * NORMAL_PEAK * exp(-HALF * x * x); }

DEVICE Real gelu_tanh_slope(Real x) {
    Real gate = gelu_gate(x), growth = GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x);
    return gate + 2 * x * (gate * (1 - gate)) * growth;
}

DEVICE Chunk slopes(i64 activation, Chunk x) {
    switch (activation) {
        case RELU: EACH(i) x[i] = x[i] > 0; break;
        case TANH: EACH(i) x[i] = tanh_slope(x[i]); break;
        case SIGMOID: EACH(i) x[i] = sigmoid(x[i]) * sigmoid(-x[i]); break;
        case SILU: EACH(i) x[i] = silu_slope(x[i]); break;
        case GELU: EACH(i) x[i] = gelu_slope(x[i]); break;
        case GELU_TANH: EACH(i) x[i] = gelu_tanh_slope(x[i]); break;
    }
    return x;
}

// An absent term is a null pointer.
DEVICE Chunk plus(Chunk x, const T* term, const Walk& walk, const Place& place, int array) {
    if (term) {
        Chunk other = load(term, walk, place, array);
        EACH(i) x[i] += other[i];
    }
    return x;
}

KERNEL arithmetic(Walk walk, T* y, const T* left, const T* right, i64 which) {
    Place place = own_place(walk);
    if (!place.count) return;
    Chunk a = load(left, walk, place, 1), b = load(right, walk, place, 2);
    switch (which) {
        case ADD: EACH(i) a[i] += b[i]; break;
        case SUBTRACT: EACH(i) a[i] -= b[i]; break;
        case MULTIPLY: EACH(i) a[i] *= b[i]; break;
        case DIVIDE: EACH(i) a[i] /= b[i]; break;
        case NEGATIVE: EACH(i) a[i] = -a[i]; break;
    }
    store(y, walk, place, a);
}

KERNEL epilogue(Walk walk, T* y, const T* x, const T* bias, const T* residual, i64 activation) {
    Place place = own_place(walk);
    if (!place.count) return;
    Chunk chunk = activated(activation, plus(load(x, walk, place, 1), bias, walk, place, 2));
    store(y, walk, place, plus(chunk, residual, walk, place, 3));
}

KERNEL activation_grad(Walk walk, T* dx, const T* dy, const T* x, const T* bias, i64 activation) {
    Place place = own_place(walk);
    if (!place.count) return;
    Chunk slope = slopes(activation, plus(load(x, walk, place, 2), bias, walk, place, 3));
    Chunk chunk = load(dy, walk, place, 1);
    EACH(i) chunk[i] *= slope[i];
    store(dx, walk, place, chunk);
}

// The second array of the walk is the full batch, so its offsets number the random bits.
KERNEL dropout(Walk walk, T* y, const T* x, const i64* context, i64 row, u64 site_offset,
               u64 threshold, double gain) {
    Place place = own_place(walk);
    if (!place.count) return;
    u64 first = place.offsets[1] + context[1] * row, step = walk.strides[1][0];
    u64 key = mix(context[0] + site_offset);
    Chunk chunk = load(x, walk, place, 0);
    EACH(i) {
        bool kept = is_kept(key, first + i * step, threshold);
        chunk[i] = kept ? chunk[i] * Real(gain) : 0;
    }
    store(y, walk, place, chunk);
}
