"""Quantises blocks of 32 values to int8 with a shared power-of-two scale. Rounding is half to even."""

import torch
from torch import nn

tokens = 4096  # on a CPU: 128
hidden = 4096  # on a CPU: 256


class Model(nn.Module):
    def forward(self, x):
        """Returns the codes and each block's exponent e, so that x is about code * 2**e."""
        blocks = x.float().unflatten(-1, (-1, 32))
        exponents = blocks.abs().amax(dim=-1).frexp().exponent.clamp(min=-100) - 7
        # Built from its bits, because pow is not exact on every device.
        inverse_scales = ((127 - exponents) << 23).view(torch.float32)
        codes = (blocks * inverse_scales[..., None]).round().clamp(-127, 127)
        return codes.flatten(-2).to(torch.int8), exponents.to(torch.int8)


def get_inputs():
    rows = tokens  # jittered
    return [torch.randn(rows, hidden) * torch.randn(hidden).exp()]


def get_init_inputs():
    return []
