import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return torch.zeros_like(x)
def get_inputs():
    return [torch.randn(64, 64)]
def get_init_inputs():
    return []
