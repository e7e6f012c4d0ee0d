// Choosing a token. A block takes one row and sorts nothing: it finds each limit by bisection. Its
// sums have one order, so they can only grow as more tokens count.

// Floats in their order are whole numbers in theirs. Both zeros are 0.
template <class S> struct Whole { typedef int type; };
template <> struct Whole<double> { typedef i64 type; };
union Magnitude {
    Real value;
    Whole<Real>::type bits;
};

DEVICE i64 rank_of(Real value) {
    Magnitude magnitude;
    magnitude.value = value < 0 ? -value : value;
    return value == 0 ? 0 : value < 0 ? -i64(magnitude.bits) : i64(magnitude.bits);
}

DEVICE Real of_rank(i64 rank) {
    Magnitude magnitude;
    magnitude.bits = rank < 0 ? -rank : rank;
    return rank < 0 ? -magnitude.value : magnitude.value;
}

// The last number from `low` to `high` that `holds`. It is taken to hold for `low`.
template <class Holds> DEVICE i64 last_that(i64 low, i64 high, Holds holds) {
    while (low < high) {
        i64 middle = high - i64((u64(high) - u64(low)) / 2);
        if (holds(middle)) low = middle;
        else high = middle - 1;
    }
    return low;
}

// The sum of `term(logit)` over the first `count` tokens, but for those below `least`.
template <class Term> DEVICE double sum_over(const T* logits, i64 count, Real least, Term term) {
    double sum = 0;
    EACH_CHUNK(at, count) {
        Chunk chunk = load(logits + at, count - at);
        Real part = 0;
        EACH(i) if (at + i < count && !(chunk[i] < least)) part += term(chunk[i]);
        sum += part;
    }
    return block_sum(sum);
}

DEVICE Real largest_of(const T* logits, i64 width) {
    Real largest = minus_infinity();
    EACH_CHUNK(at, width) {
        Chunk chunk = load(logits + at, width - at, 1, minus_infinity());
        EACH(i) largest = fmax(largest, chunk[i]);
    }
    return block_reduce(largest, [](Real a, Real b) { return fmax(a, b); });
}

// The last token if there is no other, so that a row of NaN gives one too.
DEVICE i64 first_at(const T* logits, i64 width, Real value) {
    i64 first = width - 1;
    EACH_CHUNK(at, width) {
        Chunk chunk = load(logits + at, width - at);
        EACH(i) if (chunk[i] == value && at + i < first) first = at + i;
    }
    return block_reduce(first, [](i64 a, i64 b) { return a < b ? a : b; });
}

DEVICE i64 drawn(const T* logits, i64 width, Real largest, const double* settings) {
    double temperature = settings[0], top_k = settings[1], top_p = settings[2], draw = settings[3];
    Real sharpness = Real(1 / fmax(temperature, 1e-38)), least = minus_infinity();
    auto weight = [=](Real logit) { return exp((logit - largest) * sharpness); };
    auto one = [](Real) { return Real(1); };
    // Raises `least` as far as leaves a sum of `needed`.
    auto keep = [&](double needed, auto term) {
        least = of_rank(last_that(rank_of(least), rank_of(largest), [&](i64 rank) {
            return sum_over(logits, width, of_rank(rank), term) >= needed;
        }));
    };
    if (top_k < width) keep(double(i64(top_k)), one);
    if (top_p < 1) keep(top_p * sum_over(logits, width, least, weight), weight);
    double total = sum_over(logits, width, least, weight);
    return last_that(0, width - 1, [&](i64 token) {
        double before = sum_over(logits, token, least, weight);
        return before <= draw * total && before < total;
    });
}

KERNEL sample(i64* tokens, T* logprobs, const T* logits, i64 pitch, i64 width,
              const double* settings) {
    logits += blockIdx.x * pitch, settings += blockIdx.x * 4;
    Real largest = largest_of(logits, width);
    i64 token = settings[0] == 0 ? first_at(logits, width, largest)
                                 : drawn(logits, width, largest, settings);
    auto weight = [=](Real logit) { return exp(logit - largest); };
    double total = sum_over(logits, width, minus_infinity(), weight);
    if (threadIdx.x) return;
    tokens[blockIdx.x] = token;
    logprobs[blockIdx.x] = T(Real(double(Real(logits[token])) - largest - log(total)));
}
