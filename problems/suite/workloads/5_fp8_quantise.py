"""Quantises each group of a row to fp8. Scales are powers of two, so the only rounding is the last one."""

import torch
from torch import nn

tokens = 8192  # on a CPU: 128
hidden = 7168  # on a CPU: 256
group_size = 128  # on a CPU: 32


class Model(nn.Module):
    def __init__(self, group_size):
        super().__init__()
        self.group_size = group_size

    def forward(self, x):
        """A group's largest magnitude, divided by its scale, lies in [128, 256)."""
        groups = x.float().unflatten(1, (-1, self.group_size))
        peak = groups.abs().amax(-1).clamp(min=1e-10)
        mantissa, _ = torch.frexp(peak)
        scales = peak / mantissa / 256
        return (groups / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def get_inputs():
    return [torch.randn(tokens, hidden) * torch.randn(hidden).exp()]


def get_init_inputs():
    return [group_size]


KERNELSWEEP_WORKLOADS = {
    "prefill": {"tokens": 8192, "on_cpu": {"tokens": 128}},
    "ragged_prefill": {"tokens": 901, "on_cpu": {"tokens": 29}},
    "batched_decode": {"tokens": 48, "on_cpu": {"tokens": 6}},
}
