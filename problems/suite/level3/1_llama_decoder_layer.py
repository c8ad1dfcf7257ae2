"""A Llama decoder layer over a prompt: RMS norms, rotary grouped-query attention and a SwiGLU network."""

import torch
import torch.nn.functional as F
from torch import nn

length = 1024  # on a CPU: 64
hidden = 2048  # on a CPU: 128
width = 5632  # on a CPU: 256
query_heads = 32  # on a CPU: 4
kv_heads = 4  # on a CPU: 2


def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Model(nn.Module):
    def __init__(self, hidden, width, query_heads, kv_heads):
        super().__init__()
        self.heads = [query_heads, kv_heads, kv_heads]
        self.attention_norm = nn.RMSNorm(hidden, eps=1e-5)
        self.qkv = nn.Linear(hidden, sum(self.heads) * (hidden // query_heads), bias=False)
        self.out = nn.Linear(hidden, hidden, bias=False)
        self.mlp_norm = nn.RMSNorm(hidden, eps=1e-5)
        self.gate_up = nn.Linear(hidden, 2 * width, bias=False)
        self.down = nn.Linear(width, hidden, bias=False)
        # Sharp enough attention that a mistake in it shows in the output.
        nn.init.normal_(self.qkv.weight, std=1.5 / hidden**0.5)

    def forward(self, x, cos, sin):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (sum(self.heads), -1)).transpose(1, 2)
        q, k, v = qkv.split(self.heads, dim=1)
        group = self.heads[0] // self.heads[1]
        k, v = rotate(k, cos, sin).repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        attended = F.scaled_dot_product_attention(rotate(q, cos, sin), k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


def get_inputs():
    positions = length  # jittered
    head_dim = hidden // query_heads
    angles = torch.outer(torch.arange(positions), 5e5 ** (-torch.arange(0, head_dim, 2) / head_dim))
    return [torch.randn(1, positions, hidden), angles.cos(), angles.sin()]


def get_init_inputs():
    return [hidden, width, query_heads, kv_heads]
