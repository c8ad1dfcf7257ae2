"""The gate and up projections of a SwiGLU layer: bound by memory in decode, and by arithmetic in prefill."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 2048  # on a CPU: 64
hidden = 4096  # on a CPU: 128
intermediate = 11008  # on a CPU: 256


class Model(nn.Module):
    def __init__(self, hidden, intermediate):
        super().__init__()
        self.gate = nn.Linear(hidden, intermediate, bias=False)
        self.up = nn.Linear(hidden, intermediate, bias=False)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


def get_inputs():
    return [torch.randn(tokens, hidden)]


def get_init_inputs():
    return [hidden, intermediate]


KERNELSWEEP_WORKLOADS = {
    "prefill": {"tokens": 2048, "on_cpu": {"tokens": 64}},
    "ragged_prefill": {"tokens": 333, "on_cpu": {"tokens": 19}},
    "speculative_decode": {"tokens": 5},
    "decode": {"tokens": 1},
}
