// Ampere's instructions for products of half types, and for the copies that feed them.

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

#ifdef __CUDA_ARCH__
#define MMA(type)                                                                     \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                              \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
DEVICE void multiply_add(float16, float* c, const unsigned* a, const unsigned* b) { MMA("f16"); }
DEVICE void multiply_add(bfloat16, float* c, const unsigned* a, const unsigned* b) { MMA("bf16"); }

#define PAIR(type)                                                                    \
    unsigned pair;                                                                    \
    asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));      \
    return pair
DEVICE unsigned as_pair(float16, float low, float high) { PAIR("f16"); }
DEVICE unsigned as_pair(bfloat16, float low, float high) { PAIR("bf16"); }

DEVICE unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }

#define LDMATRIX(form)                                                                         \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"    \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                              \
                 : "r"(shared_address(row))                                                    \
                 : "memory")
DEVICE void load_matrices(unsigned* r, const void* row, bool transposed) {
    if (transposed) LDMATRIX(".trans");
    else LDMATRIX("");
}

// 16 bytes into shared memory, or zeros unless `exists`. They are there after `finish_copies`.
DEVICE void start_copy(void* target, const void* source, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(target)), "l"(source), "r"(exists ? 16 : 0) : "memory");
}
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif
