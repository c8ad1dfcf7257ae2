"""Softmax of edge scores over the edges that share a target node. Edges are sorted by target."""

import torch
from torch import nn

nodes = 131072  # on a CPU: 256
mean_degree = 16  # on a CPU: 8
heads = 8  # on a CPU: 4


class Model(nn.Module):
    def forward(self, scores, targets, node_count):
        wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
        empty = wide.new_zeros(node_count, wide.shape[1])
        peaks = empty.scatter_reduce(0, targets[:, None].expand_as(wide), wide, "amax", include_self=False)
        weights = (wide - peaks[targets]).exp()
        return (weights / empty.index_add(0, targets, weights)[targets]).to(scores.dtype)


def get_inputs():
    count = nodes  # jittered
    edges = count * mean_degree
    return [2 * torch.randn(edges, heads), torch.randint(count, (edges,)).sort().values, count]


def get_init_inputs():
    return []
