"""A custom operator in CUDA, built by nvcc. For the stand-in, g++ runs its threads in turn."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distrt
from distrt import ops

SOURCE = r"""
#include "distrt_op.h"

__global__ void cubes(float *out, const float *x, const float *dy, int64_t size) {
    int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < size) out[i] = x[i] * x[i] * (dy ? 3 * dy[i] : x[i]);
}

static int cube(DistrtCall *call) {
    int64_t size = distrt_size(&call->inputs[0]);
    const float *x = (const float *)call->inputs[0].data;
    const float *dy = call->input_count > 1 ? (const float *)call->inputs[1].data : nullptr;
    cubes<<<(size + 127) / 128, 128, 0, (cudaStream_t)call->stream>>>(
        (float *)call->outputs[0].data, x, dy, size);
    cudaError_t error = cudaGetLastError();
    return error ? distrt_fail(call, cudaGetErrorString(error)) : 0;
}

static const DistrtOp ops[] = {
    {.name = "cuda_cube", .inputs = "X", .outputs = "Y", .cuda = cube, .rowwise = 1},
    {.name = "cuda_cube_grad", .backward_of = "cuda_cube", .inputs = "X, Y@GRAD",
     .outputs = "X@GRAD", .cuda = cube},
};

DISTRT_EXPORT_OPS(ops)
"""
ON_THE_HOST = """
#define __global__
static struct { int x; } blockIdx, blockDim = {128}, threadIdx;
static int cudaGetLastError() { return 0; }
static const char *cudaGetErrorString(int) { return ""; }
typedef int cudaError_t;
"""
EACH_THREAD = "for (threadIdx.x = 0; threadIdx.x < size + 127; threadIdx.x++) cubes"


def build(cuda, folder):
    if cuda == "stand-in":
        source = ON_THE_HOST + re.sub("cubes<<<.*>>>", EACH_THREAD, SOURCE)
        compiler = ["g++", "-fPIC", "-x", "c++"]
    elif shutil.which("nvcc"):
        source, compiler = SOURCE, ["nvcc", "-arch=native", "-Xcompiler=-fPIC"]
    else:
        pytest.skip("this needs nvcc")
    (folder / "cube.cu").write_text(source)
    flags = ["-std=c++20", "-shared", "-I", distrt.get_include(), "cube.cu", "-o", "cube.so"]
    subprocess.run([*compiler, *flags], cwd=folder, check=True)
    return folder / "cube.so"


def losses(cube, **settings):
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal((40, 40), np.float32) / 8 for name in "ab"}
    x, labels = random.standard_normal((12, 40), np.float32), random.integers(40, size=12)
    layer = distrt.trace(lambda p, x: cube(cube(x @ p["a"]) / 4) @ p["b"], weights)
    settings |= {"loss": ops.cross_entropy, "cluster": "inprocess"}
    optimizer = distrt.optim.SGD(layer.parameters(), lr=0.001)
    with distrt.Pipeline(layer, optimizer=optimizer, **settings) as pipeline:
        return [pipeline.train_step(x, labels).loss for _ in range(4)]


def test_a_cuda_kernel_trains_as_the_same_formula_does_on_the_cpu(cuda, tmp_path):
    distrt.load_custom_operator_lib(build(cuda, tmp_path))
    native = losses(lambda x: ops.custom("cuda_cube", x), device="gpu", stages=2, microbatches=3)
    assert_allclose(native, losses(lambda x: x * x * x, device="cpu", stages=1), rtol=1e-4)
