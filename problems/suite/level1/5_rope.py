"""Rotary position embedding of packed tokens. Channel i is paired with channel i + head_dim / 2."""

import torch
from torch import nn

tokens = 8192  # on a CPU: 64
heads = 32  # on a CPU: 4
head_dim = 128  # on a CPU: 64
max_position = 8192  # on a CPU: 128


class Model(nn.Module):
    def __init__(self, head_dim, max_position):
        super().__init__()
        frequencies = 10000.0 ** (-torch.arange(0, head_dim, 2) / head_dim)
        angles = torch.outer(torch.arange(max_position), frequencies)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x, positions):
        cos, sin = self.cos[positions, None], self.sin[positions, None]
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def get_inputs():
    rows = tokens  # jittered
    return [torch.randn(rows, heads, head_dim), torch.randint(max_position, (rows,))]


def get_init_inputs():
    return [head_dim, max_position]
