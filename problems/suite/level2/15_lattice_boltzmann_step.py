"""One collide-and-stream step of an incompressible D2Q9 lattice Boltzmann fluid on a periodic grid."""

import torch
from torch import nn

height = 1024  # on a CPU: 32
width = 2048  # on a CPU: 48

DIRECTIONS = [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (1, -1), (-1, -1), (-1, 1)]
SHARES = [4 / 9] + 4 * [1 / 9] + 4 * [1 / 36]


class Model(nn.Module):
    def __init__(self, relaxation):
        super().__init__()
        self.relaxation = relaxation
        self.register_buffer("directions", torch.tensor(DIRECTIONS, dtype=torch.float32))
        self.register_buffer("shares", torch.tensor(SHARES).view(9, 1, 1))

    def forward(self, f):
        """f is [9, height, width]: each population's departure from the fluid at rest."""
        velocity = torch.einsum("qa,qyx->ayx", self.directions, f)
        along = torch.einsum("qa,ayx->qyx", self.directions, velocity)
        speed_squared = velocity.square().sum(dim=0)
        equilibrium = self.shares * (f.sum(dim=0) + 3 * along + 4.5 * along.square() - 1.5 * speed_squared)
        f = torch.lerp(f, equilibrium, self.relaxation)
        return torch.stack([plane.roll(step, (0, 1)) for plane, step in zip(f, DIRECTIONS, strict=True)])


def get_inputs():
    rows = height  # jittered
    columns = width  # jittered
    return [0.1 * torch.randn(9, rows, columns)]


def get_init_inputs():
    return [1.5]
