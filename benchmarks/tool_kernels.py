"""The submissions that the tool benchmark brings itself."""

TRITON_RELU = """
import torch
import triton
import triton.language as tl


@triton.jit
def relu(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.maximum(tl.load(x + at, mask=at < n), 0.0), mask=at < n)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        relu[(triton.cdiv(x.numel(), 2048),)](x, out, x.numel(), BLOCK=2048)
        return out
"""

CPP_RELU = '''
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
torch::Tensor relu_forward(torch::Tensor x) {
  x = x.contiguous();
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* result = out.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) result[i] = in[i] > 0 ? in[i] : 0;
  return out;
}
"""
extension = load_inline("relu", SOURCE, functions=["relu_forward"], extra_cflags=["-O3"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.relu_forward(x)
'''

SMALL_RELU_PROBLEM = """
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x)


def get_inputs():
    return [torch.randn(256, 1024)]


def get_init_inputs():
    return []
"""
