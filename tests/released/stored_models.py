"""The model that release2/step.safetensors and release2/torch_plan.json belong to."""

import torch
from torch import nn


class Exp(nn.Module):
    def forward(self, x):
        return x.exp().log1p()


def model(gain):
    torch.manual_seed(0)
    first = nn.Linear(8, 8)
    first.weight.data *= gain
    return nn.Sequential(first, Exp(), nn.Linear(8, 4))


def batches(scale):
    return list(scale * torch.randn(4, 64, 8, generator=torch.manual_seed(1)) * 2)
