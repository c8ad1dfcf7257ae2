"""Causal attention whose scores are capped by a tanh, forward and backward."""

import torch
from torch import nn

batch = 4
length = 1024  # on a CPU: 64
heads = 16  # on a CPU: 2
head_dim = 64  # on a CPU: 16


class Model(nn.Module):
    def __init__(self, cap=5.0):
        super().__init__()
        self.cap = cap

    def forward(self, q, k, v):
        """Each is [batch, heads, length, head_dim]."""
        scores = self.cap * torch.tanh(q @ k.mT / (self.cap * q.shape[-1] ** 0.5))
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        return scores.masked_fill(future, -torch.inf).softmax(-1) @ v


def get_inputs():
    return [torch.randn(batch, heads, length, head_dim) for _ in range(3)]


def get_init_inputs():
    return []


KERNELSWEEP_PASSES = ["forward", "backward"]
KERNELSWEEP_WORKLOADS = {
    "pretraining": {"batch": 4, "length": 1024, "on_cpu": {"length": 64}},
    "short_sequences": {"batch": 32, "length": 197, "on_cpu": {"batch": 8, "length": 19}},
    "long_context": {"batch": 1, "length": 3072, "on_cpu": {"length": 160}},
}
