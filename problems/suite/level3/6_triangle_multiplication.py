"""The outgoing triangle update on a protein structure model's pair representation."""

import torch
from torch import nn

residues = 384  # on a CPU: 24
channels = 128  # on a CPU: 16


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm_in = nn.LayerNorm(channels)
        self.project_in = nn.Linear(channels, 5 * channels)
        self.norm_out = nn.LayerNorm(channels)
        self.project_out = nn.Linear(channels, channels)

    def forward(self, pair, mask):
        left, left_gate, right, right_gate, gate = self.project_in(self.norm_in(pair)).chunk(5, dim=-1)
        left = left * left_gate.sigmoid() * mask[..., None]
        right = right * right_gate.sigmoid() * mask[..., None]
        mixed = torch.einsum("ikc,jkc->ijc", left, right)
        return gate.sigmoid() * self.project_out(self.norm_out(mixed))


def get_inputs():
    count = residues  # jittered
    return [torch.randn(count, count, channels), torch.rand(count, count) < 0.9]


def get_init_inputs():
    return [channels]
