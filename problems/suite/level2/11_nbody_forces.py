"""Softened Coulomb field at every particle from all the others."""

import torch
from torch import nn

particles = 4096  # on a CPU: 128


class Model(nn.Module):
    def __init__(self, softening):
        super().__init__()
        self.softening = softening

    def forward(self, positions, charges):
        offsets = positions[:, None] - positions
        inverse_distances = (offsets.square().sum(dim=-1) + self.softening**2).rsqrt()
        return (offsets * (charges * inverse_distances**3)[..., None]).sum(dim=1)


def get_inputs():
    count = particles  # jittered
    return [4 * torch.randn(count, 3), torch.randn(count)]


def get_init_inputs():
    return [0.5]
