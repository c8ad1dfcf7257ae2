"""Reads each sequence's pages out of a paged KV cache, head-major and zeroed beyond its length."""

import torch
from torch import nn

batch = 32  # on a CPU: 8
pages_per_sequence = 64  # on a CPU: 4
page_size = 16  # on a CPU: 8
heads = 8  # on a CPU: 2
head_dim = 128  # on a CPU: 32


class Model(nn.Module):
    def forward(self, cache, page_table, lengths):
        """cache is [pages, page_size, heads, head_dim]; the result is [batch, heads, positions, head_dim]."""
        rows = cache[page_table].flatten(1, 2)
        unused = torch.arange(rows.shape[1], device=cache.device) >= lengths[:, None]
        return rows.masked_fill(unused[..., None, None], 0).transpose(1, 2).contiguous()


def get_inputs():
    sequences = batch  # jittered
    pages = sequences * pages_per_sequence
    capacity = pages_per_sequence * page_size
    return [
        torch.randn(pages, page_size, heads, head_dim),
        torch.randperm(pages).view(sequences, -1),
        torch.randint(capacity // 4, capacity + 1, (sequences,)),
    ]


def get_init_inputs():
    return []
