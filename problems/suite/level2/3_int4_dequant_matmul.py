"""Weight-only int4 matmul for decoding. A byte holds two weights, low nibble first; groups share a scale."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 16
in_features = 4096  # on a CPU: 256
out_features = 11008  # on a CPU: 128
group_size = 128  # on a CPU: 64


class Model(nn.Module):
    def __init__(self, in_features, out_features, group_size):
        super().__init__()
        groups = (out_features, in_features // group_size)
        self.register_buffer(
            "packed", torch.randint(256, (out_features, in_features // 2), dtype=torch.uint8)
        )
        self.register_buffer("zero_points", torch.randint(6, 10, groups, dtype=torch.uint8))
        self.register_buffer("scales", (0.5 + torch.rand(groups)) / (5 * in_features**0.5))

    def forward(self, x):
        codes = torch.stack([self.packed & 15, self.packed >> 4], dim=-1).view(*self.scales.shape, -1)
        weight = (codes.to(x.dtype) - self.zero_points[..., None]) * self.scales[..., None]
        return F.linear(x, weight.flatten(1))


def get_inputs():
    rows = tokens  # jittered
    return [torch.randn(rows, in_features)]


def get_init_inputs():
    return [in_features, out_features, group_size]
