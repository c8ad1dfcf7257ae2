"""Cross entropy of each token over a large vocabulary, with label smoothing. A target of -100 gives zero."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 2048  # on a CPU: 64
vocabulary = 50257  # on a CPU: 1001


class Model(nn.Module):
    def __init__(self, smoothing):
        super().__init__()
        self.smoothing = smoothing

    def forward(self, logits, targets):
        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=self.smoothing)


def get_inputs():
    rows = tokens  # jittered
    targets = torch.randint(vocabulary, (rows,)).masked_fill(torch.rand(rows) < 0.1, -100)
    return [3 * torch.randn(rows, vocabulary), targets]


def get_init_inputs():
    return [0.1]
