"""Records a training run into a .numstab file, step by step. See docs/training.md."""

import logging
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from numstab_core.base.errors import NumstabError, one_line
from numstab_core.models.inputs.saved_step import check_step_path, save_step
from numstab_core.numerics.scaled.targets import parse_formats
from numstab_core.rules.training.faults import fault_text
from numstab_core.training.recording.diagnosis import Diagnosis
from numstab_core.training.recording.hooks import Hooks
from numstab_core.training.recording.journal import Journal, rank_path
from numstab_core.training.recording.resuming import mark_of, next_step
from numstab_core.training.recording.watch import StepObservations, Watch
from numstab_core.training.recording.watched_layers import Layers, Patterns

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
    save_failure: str | os.PathLike[str] | None = None,
) -> "Recorder":
    """Start to record `model` as it trains. Use the result in a `with` block, and call its `step` once a step.

    Every step adds its loss and gradient norm, and every `every`-th its layers. In an existing recording, a run that
    has the weights of one of its steps goes on from there, and any other is a new run; `first_step` settles it by hand.
    torch's GradScaler and LossScaler are noticed; pass any other as `scaler`.

    The first step that is not finite is run again, to name the op. `save_failure` is a .safetensors file for that
    step, which `trace` takes as its `data`.
    """
    for name, value, least in (("every", every, 1), ("first_step", 0 if first_step is None else first_step, 0)):
        if type(value) is not int or value < least:
            raise NumstabError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise NumstabError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}.")
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise NumstabError(f"scaler must have a get_scale method, and {type(scaler).__name__} has none.")
    if failure := None if save_failure is None else Path(save_failure).expanduser():
        check_step_path(failure)
    layers, targets = Layers(model, include, exclude), parse_formats(formats)
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank, ranks = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
    header = {"model": layers.fingerprint, "source": layers.label, "rank": rank, "ranks": ranks}
    journal = Journal(rank_path(Path(path).expanduser(), rank), header | {"formats": [f.name for f in targets]})
    watch = Watch(layers, targets, optimizer, scaler, optimizer_state)
    return Recorder(watch, journal, every, rank, first_step, failure and rank_path(failure, rank))


class Recorder:
    """What `record` returns."""

    def __init__(
        self, watch: Watch, journal: Journal, every: int, rank: int, first_step: int | None, failure: Path | None
    ) -> None:
        self._watch, self._journal, self._every, self._rank, self._failure = watch, journal, every, rank, failure
        self._closed, self._step, self._opening = False, 0, dict[str, int]()
        watch.on_start, watch.on_diagnosis = partial(self._start, first_step), self._save
        self._hooks = Hooks(watch.layers, watch)

    def _start(self, first_step: int | None) -> None:
        """Not before, since a checkpoint may be loaded after the recorder is made."""
        self._opening = {"first_mark": (mark := mark_of(self._watch.layers))}
        has_state, notes, self._journal.latest = self._watch.has_optimizer_state, self._journal.latest, []
        self._step = next_step(notes, mark, has_state) if first_step is None else first_step
        self._watch.now.recorded = self._step % self._every == 0

    def _save(self, diagnosis: Diagnosis) -> None:
        if self._failure and (call := diagnosis.call):
            try:
                phase = diagnosis.fault["phase"] if diagnosis.fault else ""
                random_state = next(iter(call.conditions.random_states.values()))
                save_step(self._failure, call.name, call.module, call.inputs, random_state, phase)
            except NumstabError as error:
                _LOG.warning("%s", error)

    def step(self, loss: Any = None) -> None:
        """End a step: after `optimizer.step()`, with the loss as it was before any scaling.

        Without one, it is the sum of the losses that the step's backward passes began from.
        """
        if self._closed:
            raise NumstabError("This recorder is closed.")
        watch = self._watch
        try:
            given = watch.seen_loss() if loss is None and watch.now.losses else loss
            value = float(given.detach() if isinstance(given, Tensor) else given)
        except (TypeError, ValueError, RuntimeError) as error:
            if loss is None:
                raise NumstabError("No backward pass was seen in this step. Pass the loss to `step`.") from error
            raise NumstabError(f"The loss must be one number, and this {type(loss).__name__} is not.") from error
        watch.before_call()
        with torch.no_grad():
            note: dict[str, Any] = (
                watch.note(value, loss) | {"step": self._step, "mark": mark_of(watch.layers)} | self._opening
            )
            fault = note.get("fault")
            first_failure = fault and watch.on_diagnosis and not (note["skipped"] and fault["phase"] == "backward")
            if first_failure:
                _LOG.warning("%s", fault_text(self._step, note["fault"]))
            if first_failure or (fault and "origin" in fault):
                watch.on_diagnosis = None
            found = watch.rows(note["skipped"]) if watch.now.recorded or first_failure else ()
            self._journal.append([row | {"step": self._step, "rank": self._rank} for row in found], note)
        self._step, self._opening = self._step + 1, {}
        watch.now = StepObservations(self._step % self._every == 0)

    def close(self) -> None:
        """A loop that stops at a NaN has not ended that step, so it is ended here."""
        try:
            if not self._closed and self._watch.is_failing():
                self.step(self._watch.seen_loss())
        except RuntimeError as error:  # as after a device's error, which the loop has raised already
            _LOG.warning("numstab could not check the last, unfinished step (%s).", one_line(error))
        finally:
            self._closed = True
            self._hooks.remove()
            self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
