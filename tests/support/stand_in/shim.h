// CUDA's built-ins, so that a host compiler accepts the kernels' real source.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // one block runs at a time

struct Index {
    unsigned x;
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
const double* exchange(double value);  // what each lane of this warp offered
}

template <class S> S __shfl_xor_sync(unsigned, S value, int distance) {
    return S(exchange(value)[threadIdx.x % 32 ^ distance]);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const double* votes = exchange(vote);
    unsigned lanes = 0;
    for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(votes[lane]) << lane;
    return lanes;
}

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
MATH(exp) MATH(log) MATH(sqrt) MATH(tanh) MATH(erf)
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
