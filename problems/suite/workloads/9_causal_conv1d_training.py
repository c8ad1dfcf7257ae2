"""A short depthwise causal convolution with SiLU, as in state-space models, forward and backward."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 4
length = 2048  # on a CPU: 128
channels = 2048  # on a CPU: 32
width = 4


class Model(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, width) / width**0.5)
        self.bias = nn.Parameter(torch.randn(channels) / 4)

    def forward(self, x):
        """x is [batch, channels, length]."""
        channels, width = self.weight.shape
        return F.silu(F.conv1d(F.pad(x, (width - 1, 0)), self.weight[:, None], self.bias, groups=channels))


def get_inputs():
    return [torch.randn(batch, channels, length)]


def get_init_inputs():
    return [channels, width]


KERNELSWEEP_PASSES = ["forward", "backward"]
KERNELSWEEP_WORKLOADS = {
    "pretraining": {"batch": 4, "length": 2048, "on_cpu": {"length": 128}},
    "short_sequences": {"batch": 32, "length": 173, "on_cpu": {"length": 13}},
    "long_context": {"batch": 1, "length": 16384, "on_cpu": {"length": 512}},
}
