"""One decoding step of multi-head latent attention: all heads read one compressed KV cache."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 32  # on a CPU: 4
length = 2048  # on a CPU: 64
hidden = 2048  # on a CPU: 128
heads = 16  # on a CPU: 4
head_dim = 128  # on a CPU: 32
latent = 512  # on a CPU: 64


class Model(nn.Module):
    def __init__(self, hidden, heads, head_dim, latent):
        super().__init__()
        self.query = nn.Parameter(torch.randn(heads * head_dim, hidden) * (2 / hidden**0.5))
        self.key_up = nn.Parameter(torch.randn(heads, head_dim, latent) / latent**0.5)
        self.value_up = nn.Parameter(torch.randn(heads, head_dim, latent) / latent**0.5)
        self.out = nn.Parameter(torch.randn(hidden, heads * head_dim) / (heads * head_dim) ** 0.5)

    def forward(self, x, cache, lengths):
        """x is [batch, hidden] and cache is [batch, positions, latent]."""
        q = F.linear(x, self.query).unflatten(-1, self.key_up.shape[:2])
        scores = torch.einsum("bhd,hdl->bhl", q, self.key_up) @ cache.mT / q.shape[-1] ** 0.5
        unused = torch.arange(cache.shape[1], device=x.device) >= lengths[:, None]
        attended = scores.masked_fill(unused[:, None], -torch.inf).softmax(dim=-1) @ cache
        return F.linear(torch.einsum("bhl,hdl->bhd", attended, self.value_up).flatten(1), self.out)


def get_inputs():
    positions = length  # jittered
    lengths = torch.randint(positions // 4, positions + 1, (batch,))
    return [torch.randn(batch, hidden), torch.randn(batch, positions, latent), lengths]


def get_init_inputs():
    return [hidden, heads, head_dim, latent]
