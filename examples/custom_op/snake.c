/* The Snake activation, y = x + sin(a x)^2 / a, with a learned frequency a for each column. */

#include <math.h>

#include "distrt_op.h"

/* The output begins with the first input's shape and dtype, so there is only checking to do. */
static int infer(DistrtCall *call) {
    const DLTensor *x = &call->inputs[0], *a = &call->inputs[1];
    if (!distrt_is_float(x, 32) || !distrt_is_float(a, 32))
        return distrt_fail(call, "expected float32");
    if (x->ndim != 2 || a->ndim != 1 || a->shape[0] != x->shape[1])
        return distrt_fail(call, "expected X of [rows, columns] and A of [columns]");
    return 0;
}

static int snake(DistrtCall *call) {
    const float *x = call->inputs[0].data, *a = call->inputs[1].data;
    float *y = call->outputs[0].data;
    int64_t size = distrt_size(&call->inputs[0]), columns = call->inputs[1].shape[0];
    for (int64_t i = 0; i < size; i++) {
        float frequency = a[i % columns], wave = sinf(frequency * x[i]);
        y[i] = x[i] + wave * wave / frequency;
    }
    return 0;
}

static int snake_grad(DistrtCall *call) {
    const float *x = call->inputs[0].data, *a = call->inputs[1].data, *dy = call->inputs[2].data;
    float *dx = call->outputs[0].data, *da = call->outputs[1].data; /* both begin as zeros */
    int64_t size = distrt_size(&call->inputs[0]), columns = call->inputs[1].shape[0];
    for (int64_t i = 0; i < size; i++) {
        float frequency = a[i % columns];
        float wave = sinf(frequency * x[i]), slope = sinf(2 * frequency * x[i]);
        dx[i] = dy[i] * (1 + slope);
        da[i % columns] += dy[i] * (x[i] * slope - wave * wave / frequency) / frequency;
    }
    return 0;
}

static const DistrtOp ops[] = {
    {.name = "snake", .inputs = "X, A", .outputs = "Y",
     .infer = infer, .cpu = snake, .rowwise = 1, .shared = "A"},
    {.name = "snake_grad", .backward_of = "snake",
     .inputs = "X, A, Y@GRAD", .outputs = "X@GRAD, A@GRAD", .cpu = snake_grad},
};

DISTRT_EXPORT_OPS(ops)
