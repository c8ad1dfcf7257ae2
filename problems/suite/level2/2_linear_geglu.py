"""The up projection of a feed-forward layer with its GeGLU epilogue."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 2048  # on a CPU: 64
hidden = 1024  # on a CPU: 64
width = 4096  # on a CPU: 128


class Model(nn.Module):
    def __init__(self, hidden, width):
        super().__init__()
        self.gate_up = nn.Linear(hidden, 2 * width)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return F.gelu(gate, approximate="tanh") * up


def get_inputs():
    rows = tokens  # jittered
    return [torch.randn(rows, hidden)]


def get_init_inputs():
    return [hidden, width]
