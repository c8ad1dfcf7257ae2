"""SwiGLU: the gated activation between the two halves of a Llama feed-forward layer."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 256
width = 512


class Model(nn.Module):
    def forward(self, gate, up):
        return F.silu(gate) * up


def get_inputs():
    rows = tokens
    columns = width
    return [torch.randn(rows, columns), torch.randn(rows, columns)]


def get_init_inputs():
    return []
