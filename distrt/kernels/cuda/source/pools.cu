// Pooling and its gradients. A thread has one chunk of channels at one point, and gathers all
// that goes there, so nothing is added atomically.

typedef unsigned short Tap;  // the number of an element of the window

struct Spot {
    i64 row, channel, count;  // a count of 0 is past the end
    Point point;
};

DEVICE Spot own_spot(const Window& window, const Point& box) {
    unsigned chunks = (window.channels + CHUNK - 1) / CHUNK, number = thread_number();
    Spot spot;
    spot.channel = number % chunks * CHUNK, number /= chunks;
    spot.point = point_of(number, box), spot.row = number;
    spot.count = spot.row < window.batch ? window.channels - spot.channel : 0;
    return spot;
}

template <class S>
DEVICE Chunk load(const S* base, const Steps& steps, const Spot& spot, const Point& point) {
    return load(base + offset(steps, spot.row, spot.channel, point), spot.count, steps.channel);
}

template <class S> DEVICE void store(S* base, const Steps& steps, const Spot& spot, Chunk chunk) {
    store(base + offset(steps, spot.row, spot.channel, spot.point), spot.count, chunk, steps.channel);
}

struct Totals {
    Total each[CHUNK];
    DEVICE void add(Chunk terms) { EACH(i) each[i].add(terms[i]); }
    DEVICE Chunk sums() {
        Chunk chunk;
        EACH(i) chunk[i] = each[i].sum;
        return chunk;
    }
};

KERNEL max_pool(Window window, T* y, Steps ys, const T* x, Steps xs) {
    Spot spot = own_spot(window, window.places);
    if (!spot.count) return;
    Chunk best;
    EACH(i) best[i] = minus_infinity();
    Point read;
    EACH_POINT(tap, window.kernel) if (read_by(window, spot.point, tap, read)) {
        Chunk seen = load(x, xs, spot, read);
        EACH(i) if (seen[i] > best[i] || seen[i] != seen[i]) best[i] = seen[i];
    }
    store(y, ys, spot, best);
}

KERNEL sum_pool(Window window, T* y, Steps ys, const T* x, Steps xs) {
    Spot spot = own_spot(window, window.places);
    if (!spot.count) return;
    Totals totals;
    Point read;
    EACH_POINT(tap, window.kernel)
        if (read_by(window, spot.point, tap, read)) totals.add(load(x, xs, spot, read));
    store(y, ys, spot, totals.sums());
}

// The first tap that saw each largest element. Taps count from 1, and 0 stands for none.
KERNEL find_winners(Window window, Tap* winners, Steps ws, const T* y, Steps ys, const T* x,
                    Steps xs) {
    Spot spot = own_spot(window, window.places);
    if (!spot.count) return;
    Chunk best = load(y, ys, spot, spot.point), winner{};
    Point read;
    Real number = 0;
    EACH_POINT(tap, window.kernel) {
        ++number;
        if (!read_by(window, spot.point, tap, read)) continue;
        Chunk seen = load(x, xs, spot, read);
        EACH(i) if (winner[i] == 0 && (seen[i] == best[i] || seen[i] != seen[i])) winner[i] = number;
    }
    store(winners, ws, spot, winner);
}

// Without `winners`, every tap gets its place's gradient.
KERNEL unpool(Window window, T* dx, Steps xs, const T* dy, Steps ys, const Tap* winners, Steps ws) {
    Spot spot = own_spot(window, window.sizes);
    if (!spot.count) return;
    Totals totals;
    Point place;
    Real number = 0;
    EACH_POINT(tap, window.kernel) {
        ++number;
        if (!place_of(window, spot.point, tap, place)) continue;
        Chunk slope = load(dy, ys, spot, place);
        if (winners) {
            Chunk winner = load(winners, ws, spot, place);
            EACH(i) if (winner[i] != number) slope[i] = 0;
        }
        totals.add(slope);
    }
    store(dx, xs, spot, totals.sums());
}
