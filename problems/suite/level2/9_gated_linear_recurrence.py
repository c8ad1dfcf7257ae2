"""The scan h[t] = a[t] * h[t - 1] + (1 - a[t]) * x[t], where a = sigmoid(gate) and h starts at zero."""

import torch
from torch import nn

batch = 4  # on a CPU: 2
length = 2048  # on a CPU: 64
channels = 1024  # on a CPU: 64


class Model(nn.Module):
    def forward(self, x, gate):
        decay = gate.to(torch.promote_types(x.dtype, torch.float32)).sigmoid()
        state = (1 - decay) * x
        # A parallel scan: each round doubles the span that every step has folded in.
        span = 1
        while span < x.shape[1]:
            state[:, span:] += decay[:, span:] * state[:, :-span]
            decay[:, span:] = decay[:, span:] * decay[:, :-span]
            span *= 2
        return state.to(x.dtype)


def get_inputs():
    steps = length  # jittered
    # Some channels forget at once, and others remember for thousands of steps.
    gate = torch.randn(batch, steps, channels) + torch.linspace(-2, 8, channels)
    return [torch.randn(batch, steps, channels), gate]


def get_init_inputs():
    return []
