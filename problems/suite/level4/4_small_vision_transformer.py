"""A small vision transformer with random weights, in plain PyTorch: images in, class logits out."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 16  # on a CPU: 8
side = 224  # on a CPU: 32
patch = 16  # on a CPU: 8
hidden = 384  # on a CPU: 64
heads = 6  # on a CPU: 2
layers = 6  # on a CPU: 2
classes = 1000  # on a CPU: 100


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
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Model(nn.Module):
    def __init__(self, side, patch, hidden, heads, layers, classes):
        super().__init__()
        self.patch = patch
        self.embed = nn.Linear(3 * patch**2, hidden)
        self.class_token = nn.Parameter(0.1 * torch.randn(1, 1, hidden))
        self.positions = nn.Parameter(0.1 * torch.randn((side // patch) ** 2 + 1, hidden))
        self.blocks = nn.Sequential(*(Block(hidden, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(hidden)
        self.head = nn.Linear(hidden, classes)

    def forward(self, images):
        tiles = images.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        x = self.embed(tiles.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2))
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], dim=1) + self.positions
        return self.head(self.norm(self.blocks(x)[:, 0]))


def get_inputs():
    images = batch  # jittered
    return [torch.randn(images, 3, side, side)]


def get_init_inputs():
    return [side, patch, hidden, heads, layers, classes]
