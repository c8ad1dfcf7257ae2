"""Problems and submissions with one known property each."""

import textwrap

from kernelsweep.problems.record import Problem


def problem(expression, *shapes):
    names = ", ".join("xy"[: len(shapes)])
    source = f"""
        import torch

        class Model(torch.nn.Module):
            def forward(self, {names}):
                return {expression}

        def get_inputs():
            return [torch.rand(shape) for shape in {list(shapes)}]

        def get_init_inputs():
            return []
    """
    return Problem(name="probe", source=textwrap.dedent(source))


def cuda(launch):
    """They share one extension, so that it is built once."""
    return f'''
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
__global__ void coalesced(const float4* x, float4* y) {{
    long i = blockIdx.x * 256L + threadIdx.x;
    y[i] = x[i];
}}
__global__ void strided(const float* x, float* y, long n) {{
    long i = blockIdx.x * 256L + threadIdx.x;
    long j = (i * 32 & (n - 1)) + i * 32 / n;
    y[j] = x[j];
}}
__global__ void overrun(const float* x, float* y, int n) {{
    int i = blockIdx.x * 256 + threadIdx.x;
    if (i < n) y[i] = x[i];
    if (i == n) y[i] = 0;  // one past the end
}}
__global__ void racy(const float* x, float* y) {{
    __shared__ float tile[256];
    tile[threadIdx.x] = x[255 - threadIdx.x];
    y[threadIdx.x] = tile[255 - threadIdx.x];  // no barrier
}}
__global__ void spilling(const float* x, float* y, int n) {{
    float table[256];
    for (int k = 0; k < n; ++k) table[k] = x[k];
    y[threadIdx.x] = table[threadIdx.x];
}}
torch::Tensor copy(torch::Tensor input, std::string how) {{
    auto output = torch::empty_like(input);
    long n = input.numel();
    float *x = input.data_ptr<float>(), *y = output.data_ptr<float>();
    if (how == "coalesced") coalesced<<<n / 1024, 256>>>((const float4*)x, (float4*)y);
    if (how == "strided") strided<<<n / 256, 256>>>(x, y, n);
    if (how == "overrun") overrun<<<n / 256 + 1, 256>>>(x, y, n);
    if (how == "racy") racy<<<1, 256>>>(x, y);
    if (how == "spilling") spilling<<<1, 256>>>(x, y, n);
    if (how == "piecewise")
        for (long at = 0; at < n / 4; at += 256) coalesced<<<1, 256>>>((float4*)x + at, (float4*)y + at);
    return output;
}}
"""
extension = load_inline(
    "copies", "torch::Tensor copy(torch::Tensor, std::string);", cuda_sources=SOURCE, functions=["copy"]
)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.copy(x, "{launch}")
'''


TRITON_MATMUL = """
import torch, triton, triton.language as tl

@triton.jit
def product(x, y, out, N: tl.constexpr):
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    columns = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, N, 16):
        inner = start + tl.arange(0, 16)
        left, right = tl.load(x + rows * N + inner[None, :]), tl.load(y + inner[:, None] * N + columns)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + rows * N + columns, total)

class ModelNew(torch.nn.Module):
    def forward(self, x, y):
        out = torch.empty_like(x)
        product[len(x) // 128, len(x) // 128](x, y, out, len(x), num_warps=8)
        return out
"""

TRITON_OVERRUN = """
import torch, triton, triton.language as tl

@triton.jit
def copy(x, y, n):
    at = tl.arange(0, 1024)
    tl.store(y + at, tl.load(x + at, mask=at < n), mask=at <= n)  # one past the end

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        copy[(1,)](x, y, len(x))
        return y
"""


def line_of(source, words):
    return next(number for number, line in enumerate(source.split("\n"), 1) if words in line)
