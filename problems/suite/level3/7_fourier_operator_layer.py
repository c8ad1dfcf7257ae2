"""A layer of a one-dimensional Fourier neural operator: mixes channels in the lowest modes only."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 256  # on a CPU: 8
channels = 64  # on a CPU: 16
points = 1024  # on a CPU: 128
modes = 64  # on a CPU: 16


class Model(nn.Module):
    def __init__(self, channels, modes):
        super().__init__()
        # The last axis holds real and imaginary parts.
        self.spectral = nn.Parameter(torch.randn(channels, channels, modes, 2) / channels**0.5)
        self.pointwise = nn.Parameter(torch.randn(channels, channels) / channels**0.5)

    def forward(self, x):
        wide = torch.promote_types(x.dtype, torch.float32)
        weight = torch.view_as_complex(self.spectral.to(wide))
        low = torch.fft.rfft(x.to(wide))[..., : weight.shape[-1]]
        mixed = torch.einsum("bim,iom->bom", low, weight)
        # A real signal's mean has no imaginary part, and FFT libraries differ on what to do with one.
        mixed.imag[..., 0] = 0
        return F.gelu(torch.fft.irfft(mixed, n=x.shape[-1]).to(x.dtype) + self.pointwise @ x)


def get_inputs():
    samples = batch  # jittered
    return [torch.randn(samples, channels, points)]


def get_init_inputs():
    return [channels, modes]
