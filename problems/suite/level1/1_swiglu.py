"""SwiGLU: the gated activation between the two halves of a Llama feed-forward layer."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 8192  # on a CPU: 256
width = 4096  # on a CPU: 512


class Model(nn.Module):
    def forward(self, gate, up):
        return F.silu(gate) * up


def get_inputs():
    rows = tokens  # jittered
    columns = width  # jittered, align=8
    return [torch.randn(rows, columns), torch.randn(rows, columns)]


def get_init_inputs():
    return []
