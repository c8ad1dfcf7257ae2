"""MoE routing: each token's best experts, best first, and a softmax over them. Ties go to the lower id."""

import torch
from torch import nn

tokens = 32768  # on a CPU: 512
experts = 256  # on a CPU: 32
top_k = 8  # on a CPU: 4


class Model(nn.Module):
    def __init__(self, top_k):
        super().__init__()
        self.top_k = top_k

    def forward(self, logits):
        scores, expert_ids = logits.sort(dim=-1, descending=True, stable=True)
        return scores[:, : self.top_k].softmax(dim=-1), expert_ids[:, : self.top_k].contiguous()


def get_inputs():
    rows = tokens  # jittered
    return [torch.randn(rows, experts)]


def get_init_inputs():
    return [top_k]
