"""Random graphs in compressed sparse row form."""

import torch
from torch import Tensor

from kernelsweep.problems.popcorn.shapes import helper_dim, size_stream

_DEGREE_SPREAD = 8


def make_csr_graph(nodes: int, degree: int, feat: int, *, mode: str | None = None) -> tuple[Tensor, ...]:
    row_ptr, col_idx = _structure(nodes, degree, mode)
    return row_ptr, col_idx, torch.randn(len(row_ptr) - 1, helper_dim(feat, "feat", mode, align=8))


def make_csr_graph_with_edge_weights(
    nodes: int, degree: int, feat: int, *, mode: str | None = None
) -> tuple[Tensor, ...]:
    row_ptr, col_idx, node_feat = make_csr_graph(nodes, degree, feat, mode=mode)
    return row_ptr, col_idx, torch.randn(len(col_idx)), node_feat


def make_csr_fused_attention_value_graph(
    nodes: int, degree: int, feat: int, *, mode: str | None = None
) -> tuple[Tensor, ...]:
    return make_csr_graph_with_edge_weights(nodes, degree, feat, mode=mode)


def make_csr_degree_normalized_graph(
    nodes: int, degree: int, feat: int, *, mode: str | None = None
) -> tuple[Tensor, ...]:
    row_ptr, col_idx, node_feat = make_csr_graph(nodes, degree, feat, mode=mode)
    in_degrees = torch.bincount(col_idx, minlength=len(node_feat))
    return row_ptr, col_idx, node_feat, in_degrees.float() + 1


def make_csr_multihead_spmm_graph(
    nodes: int, degree: int, heads: int, dim: int, *, mode: str | None = None
) -> tuple[Tensor, ...]:
    row_ptr, col_idx = _structure(nodes, degree, mode)
    node_feat = torch.randn(len(row_ptr) - 1, heads, helper_dim(dim, "feat", mode, align=8))
    return row_ptr, col_idx, torch.randn(len(col_idx), heads), node_feat


def make_csr_scalar_edge_scores(nodes: int, degree: int, *, mode: str | None = None) -> tuple[Tensor, ...]:
    row_ptr, col_idx = _structure(nodes, degree, mode)
    return row_ptr, torch.randn(len(col_idx))


def make_csr_multihead_edge_scores(
    nodes: int, degree: int, heads: int, *, mode: str | None = None
) -> tuple[Tensor, ...]:
    row_ptr, col_idx = _structure(nodes, degree, mode)
    return row_ptr, torch.randn(len(col_idx), heads)


def _structure(nodes: int, degree: int, mode: str | None) -> tuple[Tensor, Tensor]:
    """The degrees fix the number of edges, so they are sizes; which node has which is a value."""
    nodes = helper_dim(nodes, "nodes", mode)
    generator = torch.Generator("cpu").manual_seed(size_stream("degrees", nodes, degree).getrandbits(62))
    low, high = max(1, degree - _DEGREE_SPREAD), degree + _DEGREE_SPREAD
    degrees = torch.randint(low, high + 1, (nodes,), generator=generator, device="cpu")
    order = torch.randperm(nodes)
    row_ptr = torch.nn.functional.pad(degrees.to(order.device)[order].cumsum(0), (1, 0))
    return row_ptr.int(), torch.randint(nodes, (int(degrees.sum()),), dtype=torch.int32)
