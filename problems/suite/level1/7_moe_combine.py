"""MoE combine: each token gathers its experts' output rows and sums them under its gates."""

import torch
from torch import nn

tokens = 4096  # on a CPU: 128
hidden = 2048  # on a CPU: 64
top_k = 6  # on a CPU: 2


class Model(nn.Module):
    def forward(self, expert_out, row_ids, gates):
        return (expert_out[row_ids] * gates[..., None]).sum(dim=1)


def get_inputs():
    rows = tokens  # jittered
    row_ids = torch.randperm(rows * top_k).view(rows, top_k)
    return [torch.randn(rows * top_k, hidden), row_ids, torch.randn(rows, top_k).softmax(dim=-1)]


def get_init_inputs():
    return []
