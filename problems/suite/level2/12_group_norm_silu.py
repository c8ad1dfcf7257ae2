"""A diffusion U-Net's time embedding add, group norm and SiLU."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 16  # on a CPU: 2
channels = 320  # on a CPU: 64
side = 64  # on a CPU: 16


class Model(nn.Module):
    def __init__(self, channels, groups):
        super().__init__()
        self.groups = groups
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(channels))
        self.bias = nn.Parameter(0.1 * torch.randn(channels))

    def forward(self, x, time_embedding):
        x = x + time_embedding[..., None, None]
        return F.silu(F.group_norm(x, self.groups, self.weight, self.bias))


def get_inputs():
    height = side  # jittered
    return [torch.randn(batch, channels, height, side), torch.randn(batch, channels)]


def get_init_inputs():
    return [channels, 32]
