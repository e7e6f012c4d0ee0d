/* Custom operators for distrt, in C, C++ or CUDA. There is nothing to link against.
 *
 *     static int cube(DistrtCall *call) { ...; return 0; }
 *     static const DistrtOp ops[] = {
 *         {.name = "cube", .inputs = "X", .outputs = "Y", .cpu = cube},
 *     };
 *     DISTRT_EXPORT_OPS(ops)
 */
#ifndef DISTRT_OP_H
#define DISTRT_OP_H

#include <stdint.h>
#include <stdio.h>

#ifdef __cplusplus
#define DISTRT_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define DISTRT_EXPORT __attribute__((visibility("default")))
#endif

#define DISTRT_ABI_VERSION 1
#define DISTRT_MAX_RANK 64

/* The part of DLPack that kernels need. To use dlpack.h itself, include it first. */
#ifndef DLPACK_VERSION
#ifndef DLPACK_MAJOR_VERSION
enum { kDLCPU = 1, kDLCUDA = 2 };
enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 };

typedef struct {
    int32_t device_type;
    int32_t device_id;
} DLDevice;

typedef struct {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
} DLDataType;

typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides;
    uint64_t byte_offset;
} DLTensor;
#endif
#endif

/* By the declared type, one pointer is set: `ints` for int, bool and int[], `floats` for float
 * and float[], and `text` for str. `count` is the number of elements, or of UTF-8 bytes. */
typedef struct {
    const char *name;
    int64_t count;
    const int64_t *ints;
    const double *floats;
    const char *text;
} DistrtAttribute;

/* Everything comes in its declared order, and is valid only until the function returns. Tensors
 * are dense and row-major, with no byte offset. A kernel must not write to its inputs. */
typedef struct {
    const DLTensor *inputs;
    DLTensor *outputs;
    const DistrtAttribute *attributes;
    int32_t input_count;
    int32_t output_count;
    int32_t attribute_count;
    int32_t error_size;
    char *error;  /* room for a message; see distrt_fail */
    void *stream; /* the cudaStream_t that a CUDA kernel must queue its work on */
} DistrtCall;

/* Returns 0 for success. Any other code fails the step. C++ exceptions must not escape. */
typedef int (*DistrtFunction)(DistrtCall *call);

/* Lists of names are separated by commas. Fields that do not apply stay zero. */
typedef struct {
    const char *name;
    const char *backward_of; /* the earlier op that this is the gradient of */
    const char *inputs;      /* "X, W"; a gradient op may also read outputs and "Y@GRAD" */
    const char *outputs;     /* "Y"; a gradient op's are "X@GRAD" and the like */
    const char *attributes;  /* "scale: float, axes: int[]" */
    /* Sets each output's ndim, shape and dtype, which begin as those of the first input. There
     * is no data. A gradient op, or one with one input and one output, may leave it out. */
    DistrtFunction infer;
    DistrtFunction cpu;  /* fills the outputs, which begin as zeros */
    DistrtFunction cuda; /* the same, with device pointers */
    int32_t rowwise;     /* not zero if rows are independent, which allows micro-batches */
    const char *shared;  /* with `rowwise`, the inputs that every row sees whole; "" for none */
} DistrtOp;

typedef struct {
    const DistrtOp *ops;
    int64_t count;
} DistrtOpMap;

static inline int64_t distrt_size(const DLTensor *tensor) {
    int64_t size = 1;
    for (int32_t axis = 0; axis < tensor->ndim; axis++) size *= tensor->shape[axis];
    return size;
}

static inline int distrt_is_float(const DLTensor *tensor, int bits) {
    return tensor->dtype.code == kDLFloat && tensor->dtype.bits == bits;
}

/* `return distrt_fail(call, "expected float32");` */
static inline int distrt_fail(DistrtCall *call, const char *message) {
    snprintf(call->error, (size_t)call->error_size, "%s", message);
    return 1;
}

/* Once in a library, with its array of DistrtOp. */
#define DISTRT_EXPORT_OPS(array)                                                    \
    DISTRT_EXPORT int32_t DISTRT_AbiVersion(void) { return DISTRT_ABI_VERSION; }    \
    DISTRT_EXPORT const DistrtOpMap *PD_GetOpMetaInfoMap(void) {                    \
        static const DistrtOpMap distrt_map = {array, sizeof(array) / sizeof(*array)}; \
        return &distrt_map;                                                         \
    }

#endif
