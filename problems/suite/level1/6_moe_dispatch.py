"""MoE dispatch: copy each token to its experts, grouped by expert and in token order within a group."""

import torch
from torch import nn

tokens = 4096  # on a CPU: 256
hidden = 2048  # on a CPU: 64
experts = 64  # on a CPU: 8
top_k = 6  # on a CPU: 2


class Model(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x, expert_ids):
        """Returns the rows [tokens * top_k, hidden], and the row at which each expert starts."""
        sorted_ids, order = expert_ids.flatten().sort(stable=True)
        offsets = torch.searchsorted(sorted_ids, torch.arange(self.experts + 1, device=x.device))
        return x[order // expert_ids.shape[1]], offsets


def get_inputs():
    rows = tokens  # jittered
    popularity = 0.5 * torch.randn(experts)
    expert_ids = (torch.randn(rows, experts) + popularity).topk(top_k).indices
    return [torch.randn(rows, hidden), expert_ids]


def get_init_inputs():
    return [experts]
