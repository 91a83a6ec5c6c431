"""The classic ways in which low precision fails, each as a model small enough to read."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from numstab_core.models.sources.loaded_model import LoadedModel, from_module


class Stage(nn.Module):
    """A function as a module, so that findings can name it."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


@dataclass(frozen=True)
class Exhibit:
    """One way to fail: a function that makes the input, and the named steps that are applied to it in turn."""

    inputs: Callable[[], Tensor]
    stages: dict[str, Callable[[Tensor], Tensor]]

    def load(self, label: str = "Exhibit") -> LoadedModel:
        model = nn.Sequential()
        for name, function in self.stages.items():
            model.add_module(name, Stage(function))
        return from_module(model, self.inputs(), label)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _running_total(x: Tensor) -> Tensor:
    total = torch.zeros_like(x[0])
    for term in x:
        total = total + term
    return total


# catalogue.py says what goes wrong in each.
GALLERY = {
    "square": Exhibit(
        lambda: _normal(4, 32).index_fill(1, torch.tensor(5), 400),
        {"rms_norm": lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()},
    ),
    "epsilon": Exhibit(
        lambda: _normal(16, 2),
        {"relu": torch.relu, "normalise": lambda x: x / (x.sum(-1, keepdim=True) + 1e-8)},
    ),
    "mask": Exhibit(
        lambda: _normal(8, 8),
        {"mask": lambda x: x.masked_fill(torch.ones_like(x).triu(1) > 0, -1e9), "softmax": lambda x: x.softmax(-1)},
    ),
    "positions": Exhibit(
        lambda: _normal(64),
        {"positions": lambda x: torch.arange(6000, 6064, device=x.device).to(x.dtype), "rotation": torch.sin},
    ),
    "log_softmax": Exhibit(
        lambda: 8 * _normal(4, 16),
        {"softmax": lambda x: x.softmax(-1), "log": torch.log},
    ),
    "sum": Exhibit(
        lambda: 0.5 + _normal(600, 4).abs() / 8,
        {"accumulate": _running_total},
    ),
    "variance": Exhibit(
        lambda: (30 + _normal(8, 64)).bfloat16().float(),
        {"variance": lambda x: x.square().mean(-1) - x.mean(-1).square()},
    ),
}
