"""Layer normalisation of rows whose mean is not zero."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 8192  # on a CPU: 64
hidden = 5120  # on a CPU: 320


class Model(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(hidden))
        self.bias = nn.Parameter(0.1 * torch.randn(hidden))

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias)


def get_inputs():
    rows = tokens  # jittered
    return [torch.randn(rows, hidden) + torch.randn(rows, 1)]


def get_init_inputs():
    return [hidden]
