"""The short depthwise causal convolution of state-space models, on [batch, channels, steps]."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 4  # on a CPU: 2
channels = 2048  # on a CPU: 64
length = 4096  # on a CPU: 128


class Model(nn.Module):
    def __init__(self, channels, taps):
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, taps, groups=channels)

    def forward(self, x):
        return self.conv(F.pad(x, (self.conv.kernel_size[0] - 1, 0)))


def get_inputs():
    steps = length  # jittered
    return [torch.randn(batch, channels, steps)]


def get_init_inputs():
    return [channels, 4]
