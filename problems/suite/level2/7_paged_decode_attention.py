"""One decoding step of grouped-query attention over a paged KV cache, with ragged lengths."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 32  # on a CPU: 8
pages_per_sequence = 64  # on a CPU: 4
page_size = 16  # on a CPU: 8
query_heads = 32  # on a CPU: 4
kv_heads = 8  # on a CPU: 2
head_dim = 128  # on a CPU: 32


class Model(nn.Module):
    def forward(self, q, k_cache, v_cache, page_table, lengths):
        """q is [batch, query_heads, head_dim]; a cache is [pages, page_size, kv_heads, head_dim]."""
        k, v = (cache[page_table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
        used = torch.arange(k.shape[2], device=q.device) < lengths[:, None]
        groups = q.unflatten(1, (k.shape[1], -1))
        return F.scaled_dot_product_attention(groups, k, v, attn_mask=used[:, None, None]).flatten(1, 2)


def get_inputs():
    sequences = batch  # jittered
    pages = sequences * pages_per_sequence
    capacity = pages_per_sequence * page_size
    return [
        torch.randn(sequences, query_heads, head_dim),
        torch.randn(pages, page_size, kv_heads, head_dim),
        torch.randn(pages, page_size, kv_heads, head_dim),
        torch.randperm(pages).view(sequences, -1),
        torch.randint(capacity // 4, capacity + 1, (sequences,)),
    ]


def get_init_inputs():
    return []
