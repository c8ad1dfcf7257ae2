"""Each token's cross-entropy with a z-loss, forward and backward. Tokens labelled -100 count for nothing."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 4096  # on a CPU: 64
vocabulary = 32000  # on a CPU: 512


class Model(nn.Module):
    def forward(self, logits, labels):
        wide = logits.float()
        losses = F.cross_entropy(wide, labels, reduction="none") + 1e-2 * wide.logsumexp(-1).square()
        return (losses * (labels != -100)).to(logits.dtype)


def get_inputs():
    labels = torch.randint(vocabulary, (tokens,))
    return [3 * torch.randn(tokens, vocabulary), labels.masked_fill(torch.rand(tokens) < 0.1, -100)]


def get_init_inputs():
    return []


KERNELSWEEP_PASSES = ["forward", "backward"]
KERNELSWEEP_WORKLOADS = {
    "small_vocabulary": {"tokens": 4096, "vocabulary": 32000, "on_cpu": {"tokens": 64, "vocabulary": 512}},
    "odd_vocabulary": {"tokens": 2048, "vocabulary": 50257, "on_cpu": {"tokens": 32, "vocabulary": 787}},
    "large_vocabulary": {"tokens": 1024, "vocabulary": 128256, "on_cpu": {"tokens": 16, "vocabulary": 2004}},
}
