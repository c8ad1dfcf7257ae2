"""Causal grouped-query attention over a prompt, on [batch, heads, positions, head_dim]."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 2  # on a CPU: 1
length = 1024  # on a CPU: 64
query_heads = 32  # on a CPU: 4
kv_heads = 8  # on a CPU: 2
head_dim = 128  # on a CPU: 32


class Model(nn.Module):
    def forward(self, q, k, v):
        # Repeating the heads lets PyTorch use a fused kernel in every precision.
        group = q.shape[1] // k.shape[1]
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def get_inputs():
    positions = length  # jittered
    return [torch.randn(batch, heads, positions, head_dim) for heads in (query_heads, kv_heads, kv_heads)]


def get_init_inputs():
    return []
