import torch


class Model(torch.nn.Module):
    def forward(self, a, b):
        return a * b + 1


def get_inputs():
    return [torch.randn(64, 256), torch.randn(64, 256)]
