"""RMS normalisation of each row, with a learned scale."""

import torch
from torch import nn

tokens = 256
hidden = 512


class Model(nn.Module):
    def __init__(self, hidden, eps):
        super().__init__()
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(hidden))
        self.eps = eps

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + self.eps) * self.weight


def get_inputs():
    rows = tokens
    return [torch.randn(rows, hidden)]


def get_init_inputs():
    return [hidden, 1e-5]
