// CUDA's built-ins, so that a host compiler accepts the kernels' real source.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // one block runs at a time

struct Index {
    unsigned x;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

union Offer {
    double number;
    const unsigned short* row;
    unsigned short halves[6][2];
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
const Offer* exchange(const Offer& value);  // what each lane of this warp offered
}

template <class S> S __shfl_xor_sync(unsigned, S value, int distance) {
    return S(exchange({double(value)})[threadIdx.x % 32 ^ distance].number);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const Offer* votes = exchange({double(vote)});
    unsigned lanes = 0;
    for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(votes[lane].number) << lane;
    return lanes;
}

// PTX's ldmatrix.m8n8.x4: lanes 8i to 8i + 7 name the rows of matrix i, and lane l gets the two
// neighbouring elements 2 (l % 4) and 2 (l % 4) + 1 of its row l / 4, or of that column.
inline void load_matrices(unsigned* r, const void* row, bool transposed) {
    if (reinterpret_cast<unsigned long>(row) % 16) __builtin_trap();
    const Offer* rows = exchange({.row = static_cast<const unsigned short*>(row)});
    unsigned line = threadIdx.x % 32 / 4, at = threadIdx.x % 4 * 2;
    for (int i = 0; i < 4; ++i, rows += 8) {
        auto element = [=](int e) { return transposed ? rows[e].row[line] : rows[line].row[e]; };
        r[i] = element(at) | unsigned(element(at + 1)) << 16;
    }
}

// PTX's mma.m16n8k16. A(row, k) is in lane 4 (row % 8) + k % 8 / 2, register row / 8 + 2 (k / 8);
// B(k, column) is in lane 4 column + k % 8 / 2, register k / 8; and lane l has rows l / 4 and
// l / 4 + 8 of C, at columns 2 (l % 4) and 2 (l % 4) + 1.
template <class S> void multiply_add(S, float* c, const unsigned* a, const unsigned* b) {
    Offer own;
    __builtin_memcpy(own.halves, a, 16), __builtin_memcpy(own.halves + 4, b, 8);
    const Offer* lanes = exchange(own);
    static float table[1 << 16];
    for (unsigned bits = table[1] ? 1 << 16 : 0; bits < 1 << 16; ++bits)
        table[bits] = __builtin_bit_cast(S, static_cast<unsigned short>(bits));
    for (int e = 0; e < 4; ++e) {
        unsigned row = threadIdx.x % 32 / 4 + e / 2 * 8, column = threadIdx.x % 4 * 2 + e % 2;
        for (unsigned k = 0; k < 16; ++k)
            c[e] += table[lanes[row % 8 * 4 + k % 8 / 2].halves[row / 8 + k / 8 * 2][k % 2]] *
                    table[lanes[column * 4 + k % 8 / 2].halves[4 + k / 8][k % 2]];
    }
}

template <class S> unsigned as_pair(S, float low, float high) {
    return S(low).bits | unsigned(S(high).bits) << 16;
}

inline void start_copy(void* target, const void* source, bool exists) {
    *static_cast<uint4*>(target) = exists ? *static_cast<const uint4*>(source) : uint4{};
}
inline void finish_copies() {}

inline float power_of_two(float x) { return __builtin_exp2f(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline int __ffs(unsigned word) { return __builtin_ffs(word); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned word) { return __builtin_bit_cast(float, word); }
inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float_to_half(float value) {
    return __builtin_bit_cast(unsigned short, _Float16(value));
}

#define MATH(name)                                                 \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
MATH(exp) MATH(log) MATH(log1p) MATH(sqrt) MATH(tanh) MATH(erf)
inline float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
inline double fmax(double a, double b) { return __builtin_fmax(a, b); }

// Each parameter's kind and size, since CUDA itself would read a mismatched argument as noise.
template <class A> struct Kind { static constexpr int code = __is_class(A) ? 'V' : 'i'; };
template <class A> struct Kind<A*> { static constexpr int code = 'P'; };
template <> struct Kind<double> { static constexpr int code = 'f'; };
template <> struct Kind<float> { static constexpr int code = 'f'; };
template <class A> struct Size { static constexpr int bytes = sizeof(A); };
template <class A> struct Size<A*> { static constexpr int bytes = sizeof(A); };

template <class... A> int describe(void (*)(A...), int* codes) {
    ((*codes++ = Kind<A>::code, *codes++ = Size<A>::bytes), ...);
    return sizeof...(A);
}

template <class... A> struct Invocation {
    Invocation(void (*kernel)(A...), A... arguments) { kernel(arguments...); }
};

template <class... A> void invoke(void (*kernel)(A...), void** arguments) {
    Invocation<A...>{kernel, *static_cast<A*>(*arguments++)...};  // braces go left to right
}

#define EXPORT(name)                                                             \
    extern "C" int describe_##name(int* codes) { return describe(name, codes); } \
    extern "C" void invoke_##name(void** arguments) { invoke(name, arguments); }
