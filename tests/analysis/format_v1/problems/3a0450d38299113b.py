"""Softmax of each row of logits, at a temperature."""

import torch
from torch import nn

tokens = 256
classes = 512


class Model(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, logits):
        return torch.softmax(logits / self.temperature, dim=-1)


def get_inputs():
    rows = tokens
    columns = classes
    return [2 * torch.randn(rows, columns)]


def get_init_inputs():
    return [0.7]
