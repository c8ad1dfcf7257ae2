"""A mixture-of-experts layer: dispatch, SwiGLU experts and a gated combine, beside a shared expert.

The choice of experts is an input, so that rounding cannot send a token to another expert.
"""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 4096  # on a CPU: 128
hidden = 1024  # on a CPU: 64
width = 1024  # on a CPU: 64
experts = 8  # on a CPU: 4
top_k = 2


class Expert(nn.Module):
    def __init__(self, hidden, width):
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(2 * width, hidden) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(hidden, width) / width**0.5)

    def forward(self, x):
        gate, up = F.linear(x, self.gate_up).chunk(2, dim=-1)
        return F.linear(F.silu(gate) * up, self.down)


class Model(nn.Module):
    def __init__(self, hidden, width, experts):
        super().__init__()
        self.experts = nn.ModuleList(Expert(hidden, width) for _ in range(experts))
        self.shared = Expert(hidden, width)

    def forward(self, x, expert_ids, gate_logits):
        order = expert_ids.flatten().argsort(stable=True)
        counts = torch.bincount(expert_ids.flatten(), minlength=len(self.experts))
        groups = x[order // expert_ids.shape[1]].split(counts.tolist())
        results = torch.cat([expert(rows) for expert, rows in zip(self.experts, groups, strict=True)])
        routed = results[order.argsort()].unflatten(0, expert_ids.shape)
        return self.shared(x) + (routed * gate_logits.softmax(dim=-1)[..., None]).sum(dim=1)


def get_inputs():
    rows = tokens  # jittered
    gate_logits, expert_ids = (torch.randn(rows, experts) + 0.5 * torch.randn(experts)).topk(top_k)
    return [torch.randn(rows, hidden), expert_ids, gate_logits]


def get_init_inputs():
    return [hidden, width, experts]
