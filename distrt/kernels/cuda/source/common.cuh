// What every kernel shares. It includes no header, so NVRTC alone compiles it. The loader
// defines the element type T, a second type U such as a copy's, a size DIM such as a head's,
// and a switch OPTION.

#define KERNEL extern "C" __global__ void __launch_bounds__(512)
#define DEVICE __device__ __forceinline__
#define EACH(i) _Pragma("unroll") for (int i = 0; i < CHUNK; ++i)

typedef long long i64;
typedef unsigned long long u64;

constexpr int CHUNK = 8;  // the neighbouring elements that one thread handles at a time
#define WARP 32
#define ALL_LANES 0xffffffffu

#ifdef __CUDA_ARCH__
DEVICE float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#endif

struct float16 {
    unsigned short bits;
    float16() = default;
    DEVICE explicit float16(float value) : bits(float_to_half(value)) {}
    DEVICE operator float() const { return half_to_float(bits); }
};

struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
    DEVICE explicit bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
        unsigned word = __float_as_uint(value);
        bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
    }
    DEVICE operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// The type in which a stored type is computed.
template <class S> struct Widened { typedef S type; };
template <> struct Widened<float16> { typedef float type; };
template <> struct Widened<bfloat16> { typedef float type; };
typedef Widened<T>::type Real;

constexpr float LOG2_E = 1.4426950408889634f;

// Results that will be rounded to a half type do not need the last bits of float.
constexpr bool IS_HALF = sizeof(T) == 2;
DEVICE float exponential(float x) { return IS_HALF ? power_of_two(x * LOG2_E) : exp(x); }
DEVICE double exponential(double x) { return exp(x); }
DEVICE float reciprocal(float x) { return IS_HALF ? __fdividef(1, x) : 1 / x; }
DEVICE double reciprocal(double x) { return 1 / x; }

DEVICE Real minus_infinity() { return Real(__uint_as_float(0xff800000u)); }

struct Chunk {
    Real values[CHUNK];
    DEVICE Real& operator[](int i) { return values[i]; }
};

// A sum that carries what rounding lost into the next term (Kahan 1965), and so bears any length.
struct Total {
    Real sum = 0, lost = 0;
    DEVICE void add(Real term) {
        Real before = sum;
        term += lost;
        sum += term;
        lost = sum - sum == 0 ? term - (sum - before) : 0;  // an infinite sum must not become NaN
    }
    DEVICE void scale(Real factor) { sum *= factor, lost *= factor; }
};

template <class S> struct alignas(sizeof(S) == 1 ? 8 : 16) Packed { S values[CHUNK]; };

template <class S> DEVICE bool is_packed(const S* at, i64 step, i64 count) {
    return step == 1 && count >= CHUNK && u64(at) % alignof(Packed<S>) == 0;
}

// Up to `count` elements `step` apart, in one wide access where the address allows it.
template <class S> DEVICE Chunk load(const S* at, i64 count, i64 step = 1, Real fill = 0) {
    Chunk chunk;
    if (is_packed(at, step, count)) {
        Packed<S> packed = *reinterpret_cast<const Packed<S>*>(at);
        EACH(i) chunk[i] = Real(packed.values[i]);
    } else {
        EACH(i) chunk[i] = i < count ? Real(at[i * step]) : fill;
    }
    return chunk;
}

template <class S> DEVICE void store(S* at, i64 count, Chunk chunk, i64 step = 1) {
    if (is_packed(at, step, count)) {
        Packed<S> packed;
        EACH(i) packed.values[i] = S(chunk[i]);
        *reinterpret_cast<Packed<S>*>(at) = packed;
    } else {
        EACH(i) if (i < count) at[i * step] = S(chunk[i]);
    }
}

DEVICE i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// The start of each chunk of a row that falls to this thread, where a block shares the row.
#define EACH_CHUNK(at, width) \
    for (i64 at = i64(threadIdx.x) * CHUNK; at < (width); at += i64(blockDim.x) * CHUNK)

// Every thread of the block must call this, and each gets the result. The order is fixed.
template <class S, class Combine> DEVICE S block_reduce(S value, Combine combine) {
    __shared__ S warps[WARP];
    for (int distance = WARP / 2; distance; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    if (blockDim.x == WARP) return value;
    __syncthreads();  // an earlier reduction may still be reading
    if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = warps[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; ++warp) value = combine(value, warps[warp]);
    return value;
}

template <class S> DEVICE S block_sum(S value) {
    return block_reduce(value, [](S a, S b) { return a + b; });
}

// Up to four strided arrays of one shape, with the fastest axis first.
constexpr int RANK = 6;
struct Walk {
    i64 rank, shape[RANK], strides[4][RANK];
};

// Where one thread's chunk lies in each array of a walk. A count of 0 is past the end.
struct Place {
    i64 count, offsets[4];
};

DEVICE Place locate(const Walk& walk, unsigned row, i64 column) {
    Place place;
    place.count = walk.shape[0] - column;
#pragma unroll
    for (int array = 0; array < 4; ++array) place.offsets[array] = column * walk.strides[array][0];
#pragma unroll
    for (int axis = 1; axis < RANK; ++axis) {
        if (axis >= walk.rank) break;
        unsigned size = walk.shape[axis], position = row % size;  // 32 bits divide much faster
        row /= size;
#pragma unroll
        for (int array = 0; array < 4; ++array)
            place.offsets[array] += position * walk.strides[array][axis];
    }
    if (row) place.count = 0;
    return place;
}

DEVICE Place own_place(const Walk& walk) {
    unsigned chunks = (walk.shape[0] + CHUNK - 1) / CHUNK, number = thread_number();
    return locate(walk, number / chunks, i64(number % chunks) * CHUNK);
}

template <class S>
DEVICE Chunk load(const S* base, const Walk& walk, const Place& place, int array) {
    return load(base + place.offsets[array], place.count, walk.strides[array][0]);
}

template <class S> DEVICE void store(S* base, const Walk& walk, const Place& place, Chunk chunk) {
    store(base + place.offsets[0], place.count, chunk, walk.strides[0][0]);
}

// SplitMix64, as the dropout op defines it.
constexpr u64 GAMMA = 0x9E3779B97F4A7C15ull;

DEVICE u64 mix(u64 z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ z >> 27) * 0x94D049BB133111EBull;
    return z ^ z >> 31;
}

DEVICE bool is_kept(u64 key, u64 index, u64 threshold) {
    return mix(key + index * GAMMA) >> 32 >= threshold;
}

// Keep the number of the first failed check. Threads of one launch all write the same number.
DEVICE void fail(int* failure, i64 number) {
    if (*failure == 0) *failure = number;
}
