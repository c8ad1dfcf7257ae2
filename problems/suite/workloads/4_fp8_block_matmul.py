"""An fp8 matmul with a scale for each row's group of activations, and for each square block of weights."""

import torch
from torch import nn

tokens = 4096  # on a CPU: 64
in_features = 7168  # on a CPU: 128
out_features = 4096  # on a CPU: 64
block = 128  # on a CPU: 32

KERNELSWEEP_RULES = {"atol": 2e-2, "rtol": 2e-2}


class Model(nn.Module):
    def forward(self, x, x_scales, weight, weight_scales):
        size = x.shape[1] // x_scales.shape[1]
        left = x.float() * x_scales.float().repeat_interleave(size, 1)
        right = weight.float() * weight_scales.float().repeat_interleave(size, 0).repeat_interleave(size, 1)
        return (left @ right.T).to(torch.bfloat16)


def get_inputs():
    groups = in_features // block
    return [
        torch.randn(tokens, in_features).to(torch.float8_e4m3fn),
        0.5 + torch.rand(tokens, groups),
        torch.randn(out_features, in_features).to(torch.float8_e4m3fn),
        (0.5 + torch.rand(out_features // block, groups)) / in_features**0.5,
    ]


def get_init_inputs():
    return []


KERNELSWEEP_WORKLOADS = {
    "prefill": {"tokens": 4096, "on_cpu": {"tokens": 64}},
    "ragged_prefill": {"tokens": 777, "on_cpu": {"tokens": 23}},
    "batched_decode": {"tokens": 64, "on_cpu": {"tokens": 8}},
    "decode": {"tokens": 1},
}
