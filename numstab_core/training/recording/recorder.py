"""Records a training run into a .numstab file, step by step. See docs/training.md."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.scaled_formats import parse_formats
from numstab_core.rules.training.curves import fault_text
from numstab_core.training.recording.hooks import Hooks
from numstab_core.training.recording.journal import Journal, rank_path
from numstab_core.training.recording.layers import Layers, Patterns
from numstab_core.training.recording.watch import StepObservations, Watch

_LOG = logging.getLogger("numstab")


def record(
    model: nn.Module,
    path: str | os.PathLike[str],
    optimizer: Optimizer | None = None,
    every: int = 10,
    *,
    formats: str | Iterable[str] = ("fp16", "bf16"),
    include: Patterns = None,
    exclude: Patterns = None,
    optimizer_state: bool = False,
    scaler: Any = None,
    first_step: int | None = None,
) -> "Recorder":
    """Start to record `model` as it trains. Use the result in a `with` block, and call its `step` once a step.

    Every step adds its loss and gradient norm, and every `every`-th its layers. An existing recording is continued,
    from `first_step` if that is given. torch's GradScaler and LossScaler are noticed; pass any other as `scaler`.
    """
    for name, value, least in (("every", every, 1), ("first_step", 0 if first_step is None else first_step, 0)):
        if type(value) is not int or value < least:
            raise NumstabError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise NumstabError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}.")
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise NumstabError(f"scaler must have a get_scale method, and {type(scaler).__name__} has none.")
    layers, targets = Layers(model, include, exclude), parse_formats(formats)
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank, ranks = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
    header = {"model": layers.fingerprint, "source": layers.label, "rank": rank, "ranks": ranks}
    journal = Journal(rank_path(Path(path).expanduser(), rank), header | {"formats": [f.name for f in targets]})
    watch = Watch(layers, targets, optimizer, scaler, optimizer_state)
    return Recorder(watch, journal, every, rank, journal.next_step if first_step is None else first_step)


class Recorder:
    """What `record` returns."""

    def __init__(self, watch: Watch, journal: Journal, every: int, rank: int, first_step: int) -> None:
        self._watch, self._journal, self._every, self._rank = watch, journal, every, rank
        self._failed = self._closed = False
        self._begin(first_step)
        self._hooks = Hooks(watch.layers, watch)

    def _begin(self, step: int) -> None:
        self._step, self._watch.now = step, StepObservations(step % self._every == 0)

    def step(self, loss: Any) -> None:
        """End a step: after `optimizer.step()`, with the loss as it was before any scaling."""
        if self._closed:
            raise NumstabError("This recorder is closed.")
        try:
            value = float(loss.detach() if isinstance(loss, Tensor) else loss)
        except (TypeError, ValueError, RuntimeError) as error:
            raise NumstabError(f"The loss must be one number, and this {type(loss).__name__} is not.") from error
        with torch.no_grad():
            note: dict[str, Any] = self._watch.note(value) | {"step": self._step}
            fault = note.get("fault")
            first_failure = fault and not self._failed and not (note["skipped"] and fault["phase"] == "backward")
            if first_failure:
                self._failed = True
                _LOG.warning("%s", fault_text(self._step, note["fault"]))
            found = self._watch.rows(note["skipped"]) if self._watch.now.recorded or first_failure else ()
            self._journal.append([row | {"step": self._step, "rank": self._rank} for row in found], note)
        self._begin(self._step + 1)

    def close(self) -> None:
        self._closed = True
        self._hooks.remove()
        self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
