"""Adds a residual and applies RMSNorm, from one decoded token to a long prefill. Returns both."""

import torch
from torch import nn

tokens = 8192  # on a CPU: 128
hidden = 4096  # on a CPU: 256


class Model(nn.Module):
    def __init__(self, hidden, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(0.5 + torch.rand(hidden))
        self.eps = eps

    def forward(self, x, residual):
        total = x + residual
        scale = torch.rsqrt(total.float().square().mean(-1, keepdim=True) + self.eps)
        return (total * scale).to(x.dtype) * self.weight, total


def get_inputs():
    return [torch.randn(tokens, hidden), torch.randn(tokens, hidden)]


def get_init_inputs():
    return [hidden]


KERNELSWEEP_WORKLOADS = {
    "prefill": {"tokens": 8192, "on_cpu": {"tokens": 128}},
    "ragged_prefill": {"tokens": 1237, "on_cpu": {"tokens": 37}},
    "batched_decode": {"tokens": 64, "on_cpu": {"tokens": 8}},
    "decode": {"tokens": 1},
}
