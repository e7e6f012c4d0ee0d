// A window that slides over [batch, channels, *sizes]. Missing axes come first, with size 1.

constexpr int AXES = 3;

struct Point {
    int at[AXES];
};

struct Window {
    int batch, channels;
    Point sizes, places, kernel, stride, before, dilation;
};

// The strides of one array.
struct Steps {
    i64 row, channel, along[AXES];
};

#define EACH_AXIS(axis) _Pragma("unroll") for (int axis = 0; axis < AXES; ++axis)

// The points of a box, in the order of their numbers.
#define EACH_POINT(point, box)                                             \
    for (Point point{}; point.at[0] < (box).at[0]; ++point.at[0])          \
        for (point.at[1] = 0; point.at[1] < (box).at[1]; ++point.at[1])    \
            for (point.at[2] = 0; point.at[2] < (box).at[2]; ++point.at[2])

DEVICE i64 volume(const Point& box) { return i64(box.at[0]) * box.at[1] * box.at[2]; }

// Takes the point's part of `number`, and leaves that of the axes before it.
template <class Number> DEVICE Point point_of(Number& number, const Point& box) {
    Point point;
    EACH_AXIS(turn) {
        Number size = box.at[AXES - 1 - turn];
        point.at[AXES - 1 - turn] = number % size, number /= size;
    }
    return point;
}

DEVICE i64 offset(const Steps& steps, i64 row, i64 channel, const Point& point) {
    i64 total = row * steps.row + channel * steps.channel;
    EACH_AXIS(axis) total += point.at[axis] * steps.along[axis];
    return total;
}

// Where a tap reads when the window is at `place`. False in the padding.
DEVICE bool read_by(const Window& window, const Point& place, const Point& tap, Point& read) {
    bool inside = true;
    EACH_AXIS(a) {
        read.at[a] = place.at[a] * window.stride.at[a] + tap.at[a] * window.dilation.at[a] -
                     window.before.at[a];
        inside &= read.at[a] >= 0 && read.at[a] < window.sizes.at[a];
    }
    return inside;
}

// The place from which a tap reads `read`. False if there is none.
DEVICE bool place_of(const Window& window, const Point& read, const Point& tap, Point& place) {
    bool exists = true;
    EACH_AXIS(a) {
        int start = read.at[a] + window.before.at[a] - tap.at[a] * window.dilation.at[a];
        place.at[a] = start / window.stride.at[a];
        exists &= start >= 0 && place.at[a] * window.stride.at[a] == start &&
                  place.at[a] < window.places.at[a];
    }
    return exists;
}
