"""A language model's head and its loss for each token. The logits need never reach memory."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 2048  # on a CPU: 64
hidden = 768  # on a CPU: 64
vocabulary = 32000  # on a CPU: 500


class Model(nn.Module):
    def __init__(self, hidden, vocabulary):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(vocabulary, hidden) * (2 / hidden**0.5))

    def forward(self, x, targets):
        return F.cross_entropy(F.linear(x, self.weight), targets, reduction="none")


def get_inputs():
    rows = tokens  # jittered
    return [torch.randn(rows, hidden), torch.randint(vocabulary, (rows,))]


def get_init_inputs():
    return [hidden, vocabulary]
