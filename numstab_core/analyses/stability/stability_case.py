"""What the tests of the stability suite are run on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.backends.torch.workload import Workload
from numstab_core.models.tasks.task import Task


@dataclass(frozen=True)
class StabilityCase:
    """A private fp32 copy of the model in eval mode, with one batch. `run_suite` makes one for each input."""

    workload: Workload
    task: Task
    settings: StabilitySettings
    loss: Callable[[Any], Tensor] | None  # the user's, which takes the model's output
    magnitude: float = 1.0  # of the constant that fills a pathological input; bounds move with it

    @property
    def is_pathological(self) -> bool:
        return self.magnitude != 1

    def output_vectors(self, outputs: list[Any]) -> list[Tensor]:
        """The values that count as output, in float64, as one vector for each separate output."""
        by_name: dict[Any, list[Tensor]] = {}
        for name, value in self.task.pick(outputs, self.workload.batches):
            by_name.setdefault(name, []).append(value.detach().reshape(-1).double())
        return [torch.cat(values) for values in by_name.values()]
