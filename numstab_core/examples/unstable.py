"""The stability suite's example: a network that is unsound even in fp32."""

import torch
from torch import nn

from numstab_core.backends.torch.isolation import seeded
from numstab_core.models.sources.loaded_model import LoadedModel, from_module

_WIDTH = 64
_DEPTH = 16


def load_unstable(label: str) -> LoadedModel:
    """Build the network with one random batch.

    Its weights are drawn as for a layer of 4 inputs, so each layer makes the values about 3 times as large.
    """
    with seeded(torch.device("cpu")):
        model = nn.Sequential()
        for _ in range(_DEPTH):
            layer = nn.Linear(_WIDTH, _WIDTH)
            nn.init.normal_(layer.weight, std=4**-0.5)
            model.extend([layer, nn.ReLU()])
        model.append(nn.Linear(_WIDTH, 10))
        return from_module(model.eval(), torch.randn(8, _WIDTH), label)
