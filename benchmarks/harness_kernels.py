"""Plain kernels for flashinfer-bench's RMS norms and matrix products, in Triton and in CUDA."""

import re
from string import Template

_TRITON_NORM = """import torch
import triton
import triton.language as tl

@triton.jit
def norm(x, residual, weight, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside, at = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    value = tl.load(x + at, inside, 0).to(tl.float32)
    if $adds:
        value += tl.load(residual + at, inside, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(value * value) / WIDTH + $epsilon)
    tl.store(out + at, value * scale * tl.load(weight + column, inside).to(tl.float32), inside)

def run($arguments):
    out, width = torch.empty_like(hidden_states), hidden_states.shape[1]
    norm[(len(out),)](hidden_states, $residual, weight, out, width, triton.next_power_of_2(width))
    return out
"""
_TRITON_PRODUCT = """import torch
import triton
import triton.language as tl

@triton.jit(do_not_specialize=["rows"])
def product(a, b, out, rows, N: tl.constexpr, K: tl.constexpr):
    m, n = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        left = tl.load(a + m[:, None] * K + k[None, :], m[:, None] < rows, 0)
        total = tl.dot(left, tl.load(b + n[None, :] * K + k[:, None]), total)
    tl.store(out + m[:, None] * N + n[None, :], total, m[:, None] < rows)

def run(A, B):
    out = A.new_empty(len(A), len(B))
    product[(triton.cdiv(len(A), 64), len(B) // 64)](A, B, out, len(A), *B.shape)
    return out
"""
_CUDA_NORM = """#include <torch/extension.h>
#include <cuda_bf16.h>
using bf16 = __nv_bfloat16;

__global__ void norm_rows(const bf16* x, const bf16* residual, const bf16* weight, bf16* out, int width) {
  size_t row = size_t(blockIdx.x) * width;
  float total = 0;
  for (int i = threadIdx.x; i < width; i += 32) {
    float value = __bfloat162float(x[row + i]) + ($adds ? __bfloat162float(residual[row + i]) : 0);
    total += value * value;
  }
  for (int step = 16; step; step /= 2) total += __shfl_xor_sync(~0u, total, step);
  float scale = rsqrtf(total / width + $epsilon);
  for (int i = threadIdx.x; i < width; i += 32) {
    float value = __bfloat162float(x[row + i]) + ($adds ? __bfloat162float(residual[row + i]) : 0);
    out[row + i] = __float2bfloat16(value * scale * __bfloat162float(weight[i]));
  }
}
torch::Tensor run($typed_arguments) {
  auto out = torch::empty_like(hidden_states);
  norm_rows<<<out.size(0), 32>>>((bf16*)hidden_states.data_ptr(), (bf16*)$residual.data_ptr(),
                                 (bf16*)weight.data_ptr(), (bf16*)out.data_ptr(), out.size(1));
  return out;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
"""
_CUDA_PRODUCT = """#include <torch/extension.h>
#include <cuda_fp16.h>

__global__ void product(const __half* a, const __half* b, __half* out, int depth) {
  float total = 0;
  for (int k = threadIdx.x; k < depth; k += 32)
    total += __half2float(a[size_t(blockIdx.x) * depth + k]) * __half2float(b[blockIdx.y * depth + k]);
  for (int step = 16; step; step /= 2) total += __shfl_xor_sync(~0u, total, step);
  if (threadIdx.x == 0) out[size_t(blockIdx.x) * gridDim.y + blockIdx.y] = __float2half(total);
}
torch::Tensor run(torch::Tensor A, torch::Tensor B) {
  auto out = torch::empty({A.size(0), B.size(0)}, A.options());
  product<<<dim3(A.size(0), B.size(0)), 32>>>(
      (__half*)A.data_ptr(), (__half*)B.data_ptr(), (__half*)out.data_ptr(), A.size(1));
  return out;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
"""


def kernel_for(definition: dict, language: str) -> str:
    names = list(definition["inputs"])
    if names == ["A", "B"]:
        return _TRITON_PRODUCT if language == "triton" else _CUDA_PRODUCT
    return Template(_TRITON_NORM if language == "triton" else _CUDA_NORM).substitute(
        adds=int("residual" in names),
        residual=names[-2],
        epsilon=re.findall(r"EPS = (\S+)", definition["reference"])[0],
        arguments=", ".join(names),
        typed_arguments=", ".join(f"torch::Tensor {name}" for name in names),
    )
