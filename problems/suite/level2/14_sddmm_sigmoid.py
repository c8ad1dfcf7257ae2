"""Link prediction: a sampled dense-dense product on a graph's edges, then a sigmoid."""

import torch
from torch import nn

nodes = 65536  # on a CPU: 256
mean_degree = 16  # on a CPU: 8
features = 128  # on a CPU: 32


class Model(nn.Module):
    def forward(self, left, right, sources, targets):
        return torch.sigmoid((left[sources] * right[targets]).sum(dim=-1) / left.shape[1] ** 0.5)


def get_inputs():
    count = nodes  # jittered
    sources, targets = torch.randint(count, (2, count * mean_degree))
    return [
        torch.randn(count, features),
        torch.randn(count, features),
        sources.sort().values,
        targets.clone(),
    ]


def get_init_inputs():
    return []
