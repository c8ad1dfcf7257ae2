"""Each token's KL divergence from a teacher's distribution to a student's, at a temperature."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 1024  # on a CPU: 64
vocabulary = 32000  # on a CPU: 500


class Model(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, student_logits, teacher_logits):
        student = F.log_softmax(student_logits / self.temperature, dim=-1)
        teacher = F.log_softmax(teacher_logits / self.temperature, dim=-1)
        return self.temperature**2 * F.kl_div(student, teacher, reduction="none", log_target=True).sum(dim=-1)


def get_inputs():
    rows = tokens  # jittered
    teacher_logits = 3 * torch.randn(rows, vocabulary)
    return [teacher_logits + (0.5 + 2 * torch.rand(rows, 1)) * torch.randn(rows, vocabulary), teacher_logits]


def get_init_inputs():
    return [2.0]
