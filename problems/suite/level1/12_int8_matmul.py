"""W8A8 matmul: int8 activations and weights, with a scale for each token and each output channel."""

import torch
from torch import nn

tokens = 2048  # on a CPU: 64
in_features = 1024  # on a CPU: 128
out_features = 4096  # on a CPU: 128


class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.register_buffer(
            "weight", torch.randint(-127, 128, (out_features, in_features), dtype=torch.int8)
        )
        self.register_buffer("weight_scale", (0.5 + torch.rand(out_features)) / (73 * in_features**0.5))

    def forward(self, x, x_scale):
        # Every partial sum is an integer below 2**24, so float32 gives what an int32 accumulator would.
        sums = x.float() @ self.weight.float().T
        return (sums * x_scale[:, None] * self.weight_scale).to(x_scale.dtype)


def get_inputs():
    rows = tokens  # jittered
    x = (32 * torch.randn(rows, in_features)).round().clamp(-127, 127).to(torch.int8)
    return [x, (0.5 + torch.rand(rows)) / 32]


def get_init_inputs():
    return [in_features, out_features]
