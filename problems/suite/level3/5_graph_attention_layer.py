"""A multi-head graph attention layer. Edges are sorted by target; a node with none gets zeros."""

import torch
import torch.nn.functional as F
from torch import nn

nodes = 65536  # on a CPU: 256
mean_degree = 12  # on a CPU: 8
features = 128  # on a CPU: 32
heads = 4


class Model(nn.Module):
    def __init__(self, features, heads):
        super().__init__()
        self.project = nn.Linear(features, features, bias=False)
        self.source_vector = nn.Parameter(0.3 * torch.randn(heads, features // heads))
        self.target_vector = nn.Parameter(0.3 * torch.randn(heads, features // heads))

    def forward(self, x, sources, targets):
        h = (
            self.project(x)
            .unflatten(-1, self.source_vector.shape)
            .to(torch.promote_types(x.dtype, torch.float32))
        )
        as_source, as_target = (h * self.source_vector).sum(dim=-1), (h * self.target_vector).sum(dim=-1)
        scores = F.leaky_relu(as_source[sources] + as_target[targets], 0.2)
        empty = torch.zeros_like(as_target)
        index = targets[:, None].expand_as(scores)
        weights = (scores - empty.scatter_reduce(0, index, scores, "amax", include_self=False)[targets]).exp()
        weights = weights / empty.index_add(0, targets, weights)[targets]
        gathered = torch.zeros_like(h).index_add(0, targets, h[sources] * weights[..., None])
        return F.elu(gathered.flatten(1)).to(x.dtype)


def get_inputs():
    count = nodes  # jittered
    edges = (count * mean_degree,)
    return [
        torch.randn(count, features),
        torch.randint(count, edges),
        torch.randint(count, edges).sort().values,
    ]


def get_init_inputs():
    return [features, heads]
