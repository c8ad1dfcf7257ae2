"""One explicit step of the heat equation on a periodic grid: a seven-point stencil."""

import torch
from torch import nn

depth = 256  # on a CPU: 16
height = 256  # on a CPU: 32
width = 384  # on a CPU: 48


class Model(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, u):
        neighbours = sum(u.roll(shift, axis) for axis in range(3) for shift in (-1, 1))
        return u + self.rate * (neighbours - 6 * u)


def get_inputs():
    planes = depth  # jittered
    rows = height  # jittered
    columns = width  # jittered
    return [torch.randn(planes, rows, columns)]


def get_init_inputs():
    return [0.1]
