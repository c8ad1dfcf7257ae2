"""A scan along each row: the running log-sum-exp."""

import torch
from torch import nn

batch = 4096  # on a CPU: 32
length = 4096  # on a CPU: 256


class Model(nn.Module):
    def forward(self, x):
        return x.to(torch.promote_types(x.dtype, torch.float32)).logcumsumexp(dim=-1).to(x.dtype)


def get_inputs():
    rows = batch  # jittered
    steps = length  # jittered
    return [3 * torch.randn(rows, steps)]


def get_init_inputs():
    return []
