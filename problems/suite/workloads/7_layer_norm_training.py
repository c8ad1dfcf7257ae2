"""LayerNorm, forward and backward. The parameters' gradients are sums over every row."""

import torch
from torch import nn

tokens = 4096  # on a CPU: 128
hidden = 4096  # on a CPU: 128


class Model(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.weight = nn.Parameter(0.5 + torch.rand(hidden))
        self.bias = nn.Parameter(torch.randn(hidden))

    def forward(self, x):
        return nn.functional.layer_norm(x, self.weight.shape, self.weight, self.bias)


def get_inputs():
    return [torch.randn(tokens, hidden)]


def get_init_inputs():
    return [hidden]


KERNELSWEEP_PASSES = ["forward", "backward"]
KERNELSWEEP_WORKLOADS = {
    "square": {"tokens": 4096, "hidden": 4096, "on_cpu": {"tokens": 128, "hidden": 128}},
    "many_narrow_rows": {"tokens": 32771, "hidden": 768, "on_cpu": {"tokens": 259, "hidden": 48}},
    "few_wide_rows": {"tokens": 512, "hidden": 12288, "on_cpu": {"tokens": 16, "hidden": 768}},
}
