"""Residual add and RMS norm between two transformer sublayers. Returns the norm and the new residual."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 8192  # on a CPU: 64
hidden = 4096  # on a CPU: 256


class Model(nn.Module):
    def __init__(self, hidden, eps):
        super().__init__()
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(hidden))
        self.eps = eps

    def forward(self, x, residual):
        residual = residual + x
        return F.rms_norm(residual, self.weight.shape, self.weight, self.eps), residual


def get_inputs():
    rows = tokens  # jittered
    return [torch.randn(rows, hidden), 2 * torch.randn(rows, hidden)]


def get_init_inputs():
    return [hidden, 1e-5]
