"""Grouped matmul of an MoE layer: rows are sorted by expert, and each expert has its own weight."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 8192  # on a CPU: 256
experts = 16  # on a CPU: 4
in_features = 1024  # on a CPU: 64
out_features = 1024  # on a CPU: 64


class Model(nn.Module):
    def __init__(self, experts, in_features, out_features):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(experts, out_features, in_features) / in_features**0.5)

    def forward(self, x, counts):
        groups = x.split(counts.tolist())
        return torch.cat([F.linear(rows, weight) for rows, weight in zip(groups, self.weight, strict=True)])


def get_inputs():
    rows = tokens  # jittered
    expert_ids = torch.multinomial(torch.randn(experts).exp(), rows, replacement=True)
    return [torch.randn(rows, in_features), torch.bincount(expert_ids, minlength=experts)]


def get_init_inputs():
    return [experts, in_features, out_features]
