"""A Mamba-2 style mixer. For each head, with a scalar decay and a [head_dim, state] memory S:

S[t] = exp(-rate * dt[t]) * S[t - 1] + dt[t] * outer(x[t], b[t]), and y[t] = S[t] @ c[t].

The reference evaluates the scan in chunks, with matmuls.
"""

import torch
import torch.nn.functional as F
from torch import nn

batch = 2
length = 2048  # on a CPU: 64
hidden = 1024  # on a CPU: 64
heads = 16  # on a CPU: 4
state = 64  # on a CPU: 16
chunk = 16


def decay_matrix(log_decay):
    """Entry [i, j] is the decay from after step j to after step i, and zero where j > i."""
    steps = log_decay[..., None].expand(*log_decay.shape, log_decay.shape[-1])
    return steps.tril(-1).cumsum(dim=-2).exp().tril()


def scan(x, log_decay, b, c):
    x, log_decay, b, c = (tensor.unflatten(1, (-1, chunk)) for tensor in (x, log_decay, b, c))
    log_decay = log_decay.permute(0, 3, 1, 2)
    within = decay_matrix(log_decay)
    y = torch.einsum("bhkij,bkjhp->bkihp", within * (c @ b.mT)[:, None], x)
    added = torch.einsum("bkjhp,bkjn->bhkpn", x * within[..., -1, :].permute(0, 2, 3, 1)[..., None], b)
    after = torch.einsum("bhkl,bhlpn->bhkpn", decay_matrix(log_decay.sum(dim=-1)), added)
    before = F.pad(after[:, :, :-1], (0, 0, 0, 0, 1, 0))
    faded = log_decay.cumsum(dim=-1).exp().permute(0, 2, 3, 1)[..., None]
    return (y + faded * torch.einsum("bhkpn,bkin->bkihp", before, c)).flatten(1, 2)


class Model(nn.Module):
    def __init__(self, hidden, heads, state):
        super().__init__()
        self.sizes = [hidden, hidden, state, state, heads]
        self.project_in = nn.Linear(hidden, sum(self.sizes), bias=False)
        self.log_rate = nn.Parameter(torch.linspace(-6, 0, heads))
        self.norm = nn.RMSNorm(hidden, eps=1e-5)
        self.project_out = nn.Linear(hidden, hidden, bias=False)

    def forward(self, u):
        x, gate, b, c, dt = self.project_in(u).split(self.sizes, dim=-1)
        dt = F.softplus(dt)
        x = x.unflatten(-1, (dt.shape[-1], -1)) * dt[..., None]
        y = scan(x, -self.log_rate.exp() * dt, b, c).flatten(2)
        return self.project_out(self.norm(y * F.silu(gate)))


def get_inputs():
    steps = length  # jittered, align=16
    return [torch.randn(batch, steps, hidden)]


def get_init_inputs():
    return [hidden, heads, state]
