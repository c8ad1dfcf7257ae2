"""`popcorn_pri`: the input helpers that PopcornBench problems expect in their namespace."""

from kernelsweep.problems.popcorn.graphs import (
    make_csr_degree_normalized_graph,
    make_csr_fused_attention_value_graph,
    make_csr_graph,
    make_csr_graph_with_edge_weights,
    make_csr_multihead_edge_scores,
    make_csr_multihead_spmm_graph,
    make_csr_scalar_edge_scores,
)
from kernelsweep.problems.popcorn.moe import moe_combine_inputs, moe_dispatch_inputs
from kernelsweep.problems.popcorn.shapes import jitter_int, sample_input_mode, trial_dim, trial_int

__all__ = [
    "jitter_int",
    "make_csr_degree_normalized_graph",
    "make_csr_fused_attention_value_graph",
    "make_csr_graph",
    "make_csr_graph_with_edge_weights",
    "make_csr_multihead_edge_scores",
    "make_csr_multihead_spmm_graph",
    "make_csr_scalar_edge_scores",
    "moe_combine_inputs",
    "moe_dispatch_inputs",
    "sample_input_mode",
    "trial_dim",
    "trial_int",
]
