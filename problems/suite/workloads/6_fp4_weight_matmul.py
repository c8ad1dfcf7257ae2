"""A matmul with packed fp4 weights. A byte holds two, low nibble first; every 16 share an fp8 scale."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 16
in_features = 4096  # on a CPU: 256
out_features = 8192  # on a CPU: 64


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        self.register_buffer("values", torch.cat([magnitudes, -magnitudes]))

    def forward(self, x, weight, scales):
        packed = weight.view(torch.uint8)
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).view(*scales.shape, 16)
        return F.linear(x, (self.values[codes.long()] * scales.to(x.dtype)[..., None]).flatten(1))


def get_inputs():
    packed = torch.randint(256, (out_features, in_features // 2), dtype=torch.uint8)
    scales = 0.25 + torch.rand(out_features, in_features // 16) / 4
    x = torch.randn(tokens, in_features) / in_features**0.5
    return [x, packed.view(torch.float4_e2m1fn_x2), scales.to(torch.float8_e4m3fn)]


def get_init_inputs():
    return []


KERNELSWEEP_WORKLOADS = {
    "batched_decode": {"tokens": 16},
    "decode": {"tokens": 1},
    "ragged_prefill": {"tokens": 515, "on_cpu": {"tokens": 35}},
}
