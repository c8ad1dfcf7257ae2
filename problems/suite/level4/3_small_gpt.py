"""A small GPT with random weights, in plain PyTorch: token ids in, logits at every position out."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 4  # on a CPU: 2
length = 512  # on a CPU: 32
hidden = 512  # on a CPU: 64
heads = 8  # on a CPU: 2
layers = 6  # on a CPU: 2
vocabulary = 8192  # on a CPU: 256


class Block(nn.Module):
    def __init__(self, hidden, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(hidden)
        self.qkv = nn.Linear(hidden, 3 * hidden)
        self.out = nn.Linear(hidden, hidden)
        self.mlp_norm = nn.LayerNorm(hidden)
        self.up = nn.Linear(hidden, 4 * hidden)
        self.down = nn.Linear(4 * hidden, hidden)
        # Sharp enough attention that a mistake in it shows in the output.
        nn.init.normal_(self.qkv.weight, std=1.5 / hidden**0.5)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Model(nn.Module):
    def __init__(self, vocabulary, max_length, hidden, heads, layers):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, hidden)
        self.positions = nn.Parameter(0.5 * torch.randn(max_length, hidden))
        self.blocks = nn.Sequential(*(Block(hidden, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(hidden)
        self.head = nn.Linear(hidden, vocabulary, bias=False)

    def forward(self, token_ids):
        x = self.tokens(token_ids) + self.positions[: token_ids.shape[1]]
        return self.head(self.norm(self.blocks(x)))


def get_inputs():
    positions = length  # jittered
    return [torch.randint(vocabulary, (batch, positions))]


def get_init_inputs():
    return [vocabulary, 2 * length, hidden, heads, layers]
