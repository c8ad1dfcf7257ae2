"""Causal attention within a sliding window, with logits soft-capped by tanh."""

import torch
from torch import nn

heads = 16  # on a CPU: 2
length = 2048  # on a CPU: 64
head_dim = 64  # on a CPU: 32
window = 256  # on a CPU: 16


class Model(nn.Module):
    def __init__(self, window, cap):
        super().__init__()
        self.window = window
        self.cap = cap

    def forward(self, q, k, v):
        positions = torch.arange(q.shape[-2], device=q.device)
        distance = positions[:, None] - positions
        scores = self.cap * torch.tanh(q @ k.mT / (self.cap * q.shape[-1] ** 0.5))
        scores = scores.masked_fill((distance < 0) | (distance >= self.window), -torch.inf)
        return scores.softmax(dim=-1) @ v


def get_inputs():
    positions = length  # jittered
    return [torch.randn(heads, positions, head_dim) for _ in range(3)]


def get_init_inputs():
    return [window, 20.0]
