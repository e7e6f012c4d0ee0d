// Softmax, cross-entropy and the middle of attention. One block handles one dense row.

// The probability of a score is exp(score - shift) / total.
struct Normalizer {
    Real shift, total;
};

DEVICE Real as_shift(Real largest) { return largest == minus_infinity() ? 0 : largest; }

// One pass over the row (Milakov and Gimelshein 2018). `scores` pads with minus infinity.
template <class Scores> DEVICE Normalizer normalizer(i64 width, Scores scores) {
    Real largest = minus_infinity();
    Total total;
    EACH_CHUNK(at, width) {
        Chunk chunk = scores(at);
        Real before = largest;
        EACH(i) largest = fmax(largest, chunk[i]);
        Real shift = as_shift(largest), part = 0;
        EACH(i) part += exponential(chunk[i] - shift);
        total.scale(exponential(before - shift));
        total.add(part);
    }
    Real shift = as_shift(block_reduce(largest, [](Real a, Real b) { return fmax(a, b); }));
    return {shift, block_sum(total.sum * exp(largest - shift))};
}

DEVICE Normalizer row_normalizer(const T* x, i64 width) {
    return normalizer(width, [=](i64 at) { return load(x + at, width - at, 1, minus_infinity()); });
}

KERNEL softmax(T* y, const T* x, i64 width, i64 logarithm) {
    x += blockIdx.x * width, y += blockIdx.x * width;
    Normalizer by = row_normalizer(x, width);
    Real factor = 1 / by.total, offset = log(by.total);
    EACH_CHUNK(at, width) {
        Chunk chunk = load(x + at, width - at);
        EACH(i) {
            Real shifted = chunk[i] - by.shift;
            chunk[i] = logarithm ? shifted - offset : exponential(shifted) * factor;
        }
        store(y + at, width - at, chunk);
    }
}

KERNEL softmax_grad(T* dx, const T* dy, const T* y, i64 width) {
    dx += blockIdx.x * width, dy += blockIdx.x * width, y += blockIdx.x * width;
    Total total;
    EACH_CHUNK(at, width) {
        Chunk slope = load(dy + at, width - at), weight = load(y + at, width - at);
        Real part = 0;
        EACH(i) part += slope[i] * weight[i];
        total.add(part);
    }
    Real mean = block_sum(total.sum);
    EACH_CHUNK(at, width) {
        Chunk slope = load(dy + at, width - at), weight = load(y + at, width - at);
        EACH(i) slope[i] = weight[i] * (slope[i] - mean);
        store(dx + at, width - at, slope);
    }
}

// The rows of `logits` are `pitch` apart.
KERNEL cross_entropy(Real* losses, const T* logits, i64 pitch, const i64* labels, i64 width,
                     i64 ignored, int* failure, i64 bad_label) {
    logits += blockIdx.x * pitch;
    i64 label = labels[blockIdx.x];
    Real loss = 0;
    if (label != ignored && label >= 0 && label < width) {
        Normalizer by = row_normalizer(logits, width);
        loss = log(by.total) - (Real(logits[label]) - by.shift);
    } else if (label != ignored) {
        fail(failure, bad_label);
    }
    if (threadIdx.x == 0) losses[blockIdx.x] = loss;
}

// The gradient of one row's loss. It goes on with zeros, up to `padded`.
DEVICE void row_gradient(T* dx, const T* logits, i64 label, Real shift, Real factor, Real slope,
                         i64 width, i64 padded) {
    EACH_CHUNK(at, padded) {
        Chunk chunk = load(logits + at, width - at);
        EACH(i) chunk[i] = exponential(chunk[i] - shift) * factor;
        if (u64(label - at) < CHUNK) EACH(i) chunk[i] -= at + i == label;
        EACH(i) chunk[i] *= slope;
        if (at + CHUNK > width) EACH(i) chunk[i] = at + i < width ? chunk[i] : 0;
        store(dx + at, padded - at, chunk);
    }
}

DEVICE void clear_row(T* row, i64 width) {
    EACH_CHUNK(at, width) store(row + at, width - at, Chunk{});
}

KERNEL cross_entropy_grad(T* dx, const Real* dy, const T* logits, i64 pitch, const i64* labels,
                          i64 width, i64 ignored, i64 padded) {
    dx += blockIdx.x * padded, logits += blockIdx.x * pitch;
    i64 label = labels[blockIdx.x];
    if (label == ignored) return clear_row(dx, padded);
    Normalizer by = row_normalizer(logits, width);
    row_gradient(dx, logits, label, by.shift, 1 / by.total, dy[blockIdx.x], width, padded);
}

// The steps of a softmax whose classes are divided among shards. opset/class_shares.py has more.
constexpr i64 ELSEWHERE = -1, IGNORED = -2;

// The members have `each` units of `width` classes, and the first `longer` have one more.
KERNEL places_in_share(i64* places, const i64* labels, const i64* member, i64 count, i64 ignored,
                       i64 classes, i64 each, i64 longer, i64 width, int* failure, i64 bad_label) {
    i64 row = thread_number();
    if (row >= count) return;
    auto start = [=](i64 n) { return (n * each + (n < longer ? n : longer)) * width; };
    i64 label = labels[row], first = start(*member);
    bool is_own = label >= first && label < start(*member + 1);
    if (label != ignored && (label < 0 || label >= classes)) fail(failure, bad_label);
    places[row] = label == ignored ? IGNORED : is_own ? label - first : ELSEWHERE;
}

KERNEL share_totals(Real* totals, const T* logits, i64 pitch, const i64* places, i64 width) {
    totals += blockIdx.x * 3, logits += blockIdx.x * pitch;
    i64 place = places[blockIdx.x];
    Real top = 0, excess = 0;
    if (place != IGNORED) {
        Normalizer by = row_normalizer(logits, width);
        top = by.total == 0 ? minus_infinity() : by.shift, excess = by.total - 1;
    }
    if (threadIdx.x) return;
    totals[0] = top, totals[1] = excess, totals[2] = place >= 0 ? Real(logits[place]) : 0;
}

KERNEL join_totals(Real* losses, Real* shifts, Real* offsets, const Real* own,
                   const Real* everyones, const i64* places, i64 count, i64 shards) {
    i64 row = thread_number();
    if (row >= count) return;
    own += row * 3, everyones += row * 3;
    Real top = minus_infinity(), rest = 0, ties = 0;
    for (i64 n = 0; n < shards; ++n) top = fmax(top, everyones[n * count * 3]);
    for (i64 n = 0; n < shards; ++n) {
        const Real* totals = everyones + n * count * 3;
        rest += totals[0] == top ? totals[1] : exp(totals[0] - top) * (1 + totals[1]);
        ties += totals[0] == top;
    }
    Real shift = as_shift(own[0]), offset = log1p(rest + (ties - 1)) + (top - own[0]);
    shifts[row] = shift, offsets[row] = offset;
    losses[row] = places[row] >= 0 ? offset + (shift - own[2]) : 0;
}

KERNEL share_grad(T* dx, const T* logits, i64 pitch, const Real* dy, const i64* places,
                  const Real* shifts, const Real* offsets, i64 width, i64 padded) {
    i64 row = blockIdx.x;
    dx += row * padded, logits += row * pitch;
    if (places[row] == IGNORED) return clear_row(dx, padded);
    row_gradient(dx, logits, places[row], shifts[row], exp(-offsets[row]), dy[row], width, padded);
}

// Turns a row of scores into weights, and, given `dweights`, also gives the scores' gradient.
// The rows are those from `first_row` on, of all `[batch, heads, queries]`. Given a `context`,
// some weights are dropped.
KERNEL attention_weights(T* weights, T* dscores, const Real* scores, const Real* dweights,
                         Walk walk, const T* mask, i64 first_row, i64 queries, i64 keys,
                         i64 causal, const i64* context, Dropout drop) {
    i64 start = blockIdx.x * keys, row = first_row + blockIdx.x, query = row % queries;
    i64 seen = causal && query < keys ? query + 1 : keys;
    i64 step = walk.strides[0][0];
    if (mask) mask += locate(walk, row, 0).offsets[0];
    auto masked = [=](i64 at) {
        Chunk chunk = load(scores + start + at, seen - at, 1, minus_infinity());
        if (mask) {
            Chunk term = load(mask + at * step, seen - at, step);
            EACH(i) chunk[i] += term[i];
        }
        return chunk;
    };
    Normalizer by = normalizer(seen, masked);
    Real factor = by.total == 0 ? 0 : 1 / by.total;  // a query that sees no key gives zeros
    auto weighted = [=](i64 at) {
        if (at >= seen) return Chunk{};
        Chunk chunk = masked(at);
        EACH(i) chunk[i] = exponential(chunk[i] - by.shift) * factor;
        return chunk;
    };
    u64 key = context ? drop.key(context) : 0, place = drop.place(row, context);
    auto dropped = [=](Chunk chunk, i64 at) {
        if (!context || at >= seen) return chunk;
        EACH(i) {
            bool kept = is_kept(key, place * keys + at + i, drop.threshold);
            chunk[i] = kept ? chunk[i] * Real(drop.gain) : 0;
        }
        return chunk;
    };
    Real mean = 0;
    EACH_CHUNK(at, keys) {
        Chunk weight = dropped(weighted(at), at);
        store(weights + start + at, keys - at, weight);
        if (dweights) {
            Chunk slope = load(dweights + start + at, seen - at);
            EACH(i) mean += slope[i] * weight[i];
        }
    }
    if (!dweights) return;
    mean = block_sum(mean);
    EACH_CHUNK(at, keys) {
        Chunk weight = weighted(at), slope = dropped(load(dweights + start + at, seen - at), at);
        EACH(i) slope[i] = weight[i] * (slope[i] - mean);
        store(dscores + start + at, keys - at, slope);
    }
}
