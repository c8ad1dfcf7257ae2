import torch
import torch.nn.functional as F

tokens = 256


class Model(torch.nn.Module):
    def forward(self, gate, up):
        return F.silu(gate) * up


def get_inputs():
    return [torch.randn(tokens, 512), torch.randn(tokens, 512)]


def get_init_inputs():
    return []
