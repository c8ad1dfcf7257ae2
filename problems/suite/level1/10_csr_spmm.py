"""A sparse matrix in CSR form times a dense one. Row lengths are skewed, and some rows are empty."""

import torch
import torch.nn.functional as F
from torch import nn

nodes = 131072  # on a CPU: 256
mean_degree = 16  # on a CPU: 8
features = 128  # on a CPU: 32


class Model(nn.Module):
    def forward(self, row_ptr, columns, values, dense):
        return F.embedding_bag(
            columns, dense, row_ptr, mode="sum", per_sample_weights=values, include_last_offset=True
        )


def get_inputs():
    rows = nodes  # jittered
    entries = rows * mean_degree
    cuts = torch.randint(entries + 1, (rows - 1,)).sort().values
    row_ptr = torch.cat([torch.tensor([0]), cuts, torch.tensor([entries])])
    return [row_ptr, torch.randint(rows, (entries,)), torch.randn(entries), torch.randn(rows, features)]


def get_init_inputs():
    return []
