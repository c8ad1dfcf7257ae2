"""A diffusion transformer's block, whose norms and residual gates are modulated by a condition."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 8  # on a CPU: 2
patches = 256  # on a CPU: 48
hidden = 1152  # on a CPU: 96
heads = 18  # on a CPU: 3


class Model(nn.Module):
    def __init__(self, hidden, heads):
        super().__init__()
        self.heads = heads
        self.modulation = nn.Linear(hidden, 6 * hidden)
        self.qkv = nn.Linear(hidden, 3 * hidden)
        self.out = nn.Linear(hidden, hidden)
        self.up = nn.Linear(hidden, 4 * hidden)
        self.down = nn.Linear(4 * hidden, hidden)
        # Sharp enough attention that a mistake in it shows in the output.
        nn.init.normal_(self.qkv.weight, std=1.5 / hidden**0.5)

    def forward(self, x, condition):
        shift, scale, gate = self.modulation(F.silu(condition)).view(len(x), 3, 2, 1, -1).unbind(1)
        h = F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, 0]) + shift[:, 0]
        q, k, v = self.qkv(h).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + gate[:, 0] * self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        h = F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, 1]) + shift[:, 1]
        return x + gate[:, 1] * self.down(F.gelu(self.up(h), approximate="tanh"))


def get_inputs():
    count = patches  # jittered
    return [torch.randn(batch, count, hidden), torch.randn(batch, hidden)]


def get_init_inputs():
    return [hidden, heads]
