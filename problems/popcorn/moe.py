"""Inputs for mixture-of-experts dispatch and combine."""

import torch

from kernelsweep.problems.popcorn.shapes import helper_dim


def moe_dispatch_inputs(
    tokens: int, hidden: int, experts: int, *, mode: str | None = None
) -> list[torch.Tensor]:
    """Token t belongs in row `expert_offsets[expert_idx[t]] + slot_idx[t]`, and every row has one token."""
    tokens, hidden = _sizes(tokens, hidden, mode)
    expert_idx = torch.randint(experts, (tokens,))
    counts = torch.bincount(expert_idx, minlength=experts)
    expert_offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    rows = expert_idx.argsort(stable=True).argsort()
    slot_idx = rows - expert_offsets[expert_idx]
    return [torch.randn(tokens, hidden), expert_idx.int(), slot_idx.int(), expert_offsets.int()]


def moe_combine_inputs(
    tokens: int, hidden: int, fanout: int, *, mode: str | None = None
) -> list[torch.Tensor | int]:
    """Each token has `fanout` rows, whose gates sum to one. Rows come in no order, as experts return them."""
    tokens, hidden = _sizes(tokens, hidden, mode)
    order = torch.randperm(tokens * fanout)
    gates = torch.randn(tokens, fanout).softmax(dim=1).flatten()[order]
    return [torch.randn(tokens * fanout, hidden), (order // fanout).int(), gates, tokens]


def _sizes(tokens: int, hidden: int, mode: str | None) -> tuple[int, int]:
    return helper_dim(tokens, "tokens", mode, align=64), helper_dim(hidden, "hidden", mode, align=16)
