"""Causal grouped-query attention of new tokens over a KV cache that ends with them: decode, or prefill."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 2
new_tokens = 2048  # on a CPU: 64
cached_tokens = 0
query_heads = 32  # on a CPU: 4
kv_heads = 8  # on a CPU: 2
head_dim = 128  # on a CPU: 32


class Model(nn.Module):
    def forward(self, q, k, v):
        """q is [batch, query_heads, new, head_dim]; k and v are [batch, kv_heads, cached + new, head_dim]."""
        new, total = q.shape[2], k.shape[2]
        visible = torch.ones(new, total, dtype=torch.bool, device=q.device).tril(total - new)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible, enable_gqa=True)


def get_inputs():
    cache = (batch, kv_heads, cached_tokens + new_tokens, head_dim)
    return [torch.randn(batch, query_heads, new_tokens, head_dim), torch.randn(cache), torch.randn(cache)]


def get_init_inputs():
    return []


KERNELSWEEP_WORKLOADS = {
    "prefill": {"batch": 2, "new_tokens": 2048, "cached_tokens": 0, "on_cpu": {"new_tokens": 64}},
    "chunked_prefill": {
        "batch": 1,
        "new_tokens": 500,
        "cached_tokens": 3584,
        "on_cpu": {"new_tokens": 21, "cached_tokens": 96},
    },
    "batched_decode": {"batch": 32, "new_tokens": 1, "cached_tokens": 1023, "on_cpu": {"cached_tokens": 31}},
    "long_decode": {"batch": 1, "new_tokens": 1, "cached_tokens": 32000, "on_cpu": {"cached_tokens": 500}},
}
