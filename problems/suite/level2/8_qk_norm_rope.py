"""Splits a fused QKV projection into heads, then RMS-normalises and rotates the queries and keys."""

import torch
import torch.nn.functional as F
from torch import nn

length = 4096  # on a CPU: 64
query_heads = 32  # on a CPU: 4
kv_heads = 8  # on a CPU: 2
head_dim = 128  # on a CPU: 64


class Model(nn.Module):
    def __init__(self, query_heads, kv_heads, head_dim):
        super().__init__()
        self.heads = [query_heads, kv_heads, kv_heads]
        self.q_weight = nn.Parameter(1 + 0.1 * torch.randn(head_dim))
        self.k_weight = nn.Parameter(1 + 0.1 * torch.randn(head_dim))

    def forward(self, qkv, cos, sin):
        """Each result is [heads, positions, head_dim]."""
        q, k, v = qkv.unflatten(1, (sum(self.heads), -1)).transpose(0, 1).split(self.heads)
        return (
            self.rotate(q, self.q_weight, cos, sin),
            self.rotate(k, self.k_weight, cos, sin),
            v.contiguous(),
        )

    def rotate(self, x, weight, cos, sin):
        first, second = F.rms_norm(x, weight.shape, weight, 1e-6).chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def get_inputs():
    positions = length  # jittered
    angles = torch.outer(torch.arange(positions), 1e6 ** (-torch.arange(0, head_dim, 2) / head_dim))
    return [torch.randn(positions, (query_heads + 2 * kv_heads) * head_dim), angles.cos(), angles.sin()]


def get_init_inputs():
    return [query_heads, kv_heads, head_dim]
