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

from numstab_core.base.errors import NumstabError
from numstab_core.models.inputs.saved_step import check_step_path, save_step
from numstab_core.numerics.scaled.targets import parse_formats
from numstab_core.rules.training.faults import fault_text
from numstab_core.training.recording.failures.diagnosis import Diagnosis
from numstab_core.training.recording.guard import Guard
from numstab_core.training.recording.hooks import Hooks
from numstab_core.training.recording.measuring.on_device import load_kernels
from numstab_core.training.recording.observer import StepObserver
from numstab_core.training.recording.reporter import StepReporter
from numstab_core.training.recording.stacks import rank_and_world_size
from numstab_core.training.recording.watched_layers import Patterns, WatchedLayers
from numstab_core.training.recording.writing.journal import Journal, rank_path
from numstab_core.training.recording.writing.resuming import next_step, weights_checksum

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
    _check_whole_number("every", every, least=1)
    if first_step is not None:
        _check_whole_number("first_step", first_step, least=0)
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise NumstabError(
            f"optimizer must be a torch optimizer, not {type(optimizer).__name__}. Of several, pass any one or none, "
            "and the others are noticed when they step."
        )
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise NumstabError(f"scaler must have a get_scale method, and {type(scaler).__name__} has none.")
    failure_path = None
    if save_failure is not None:
        failure_path = Path(save_failure).expanduser()
        check_step_path(failure_path)
    layers = WatchedLayers(model, include, exclude)
    parsed_formats = parse_formats(formats)
    if layers.device.type == "cpu":
        load_kernels(parsed_formats)
    rank, ranks = rank_and_world_size()
    header = {
        "model": layers.fingerprint,
        "source": layers.label,
        "rank": rank,
        "ranks": ranks,
        "formats": [format.name for format in parsed_formats],
    }
    journal = Journal(rank_path(Path(path).expanduser(), rank), header)
    observer = StepObserver(layers, parsed_formats, optimizer=optimizer, scaler=scaler)
    reporter = StepReporter(observer, with_optimizer_state=optimizer_state)
    if failure_path:
        failure_path = rank_path(failure_path, rank)
    return Recorder(
        observer, reporter, journal, every=every, rank=rank, first_step=first_step, failure_path=failure_path
    )


def _check_whole_number(name: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise NumstabError(f"{name} must be a whole number, {least} or more, not {value!r}.")


class Recorder:
    """A recording in progress, which `record` returns. The loop calls `step` once a step, and `close` at the end.

    Its Hooks tell a StepObserver what happens, and `step` writes a StepReporter's account of that to the Journal.
    """

    def __init__(
        self,
        observer: StepObserver,
        reporter: StepReporter,
        journal: Journal,
        every: int,
        rank: int,
        first_step: int | None,
        failure_path: Path | None,
    ) -> None:
        self._observer = observer
        self._reporter = reporter
        self._journal = journal
        self._every = every
        self._rank = rank
        self._failure_path = failure_path
        self._closed = False
        self.counts_from = 0  # the number of a new run's first step
        self._step = 0
        self._has_stepped = False
        self._guard = Guard()
        self._first_note: dict[str, int] = {}  # what only the first step's note holds
        observer.on_start = partial(self._start, first_step)
        observer.first_failure.on_diagnosis = self._save_failure
        self._hooks = Hooks(observer.layers, observer, self._guard)

    def _start(self, first_step: int | None) -> None:
        """Decide the first step's number. That waits for training to begin, as a checkpoint may yet be loaded."""
        self._step = first_step or 0
        checksum = weights_checksum(self._observer.layers)
        self._first_note = {"first_mark": checksum}
        if self._observer.layers.left_out:
            self._first_note["left_out"] = self._observer.layers.left_out
        if first_step is None:
            first_step = next_step(self._journal.latest, checksum, self._observer.has_optimizer_state)
        self._journal.latest = []  # to free them
        self._step = first_step
        self._observer.now.recorded = self._is_recorded()
        if first_step == self.counts_from:
            self._first_note["new_run"] = True

    def _is_recorded(self) -> bool:
        return self._step % self._every == 0 or self._step == self.counts_from

    def _save_failure(self, diagnosis: Diagnosis) -> None:
        call = diagnosis.call
        if self._failure_path and call:
            phase = diagnosis.fault["phase"] if diagnosis.fault else ""
            random_state = next(iter(call.conditions.random_states.values()))
            try:
                save_step(self._failure_path, call.name, call.module, call.inputs, random_state, phase)
            except NumstabError as error:
                _LOG.warning("%s", error)

    def step(self, loss: Any = None) -> None:
        """End a step: after `optimizer.step()`, with the loss as it was before any scaling.

        Without one, it is the sum of the losses that the step's backward passes began from.
        """
        if self._closed:
            raise NumstabError("This recorder is closed.")
        loss_value = self._loss_value(loss)
        note: dict[str, Any] = {"loss": loss_value, "skipped": False}
        rows: list[dict[str, Any]] = []
        with self._guard, torch.no_grad():
            self._observer.before_call()
            if loss_value is None:
                raise NumstabError("its loss is not known")
            note = self._reporter.note(loss_value, loss)
            note["mark"] = weights_checksum(self._observer.layers)
            is_first_failure = self._report_failure(note)
            if self._observer.now.recorded or is_first_failure:
                rows = self._reporter.rows(note["skipped"])
        note |= {"step": self._step, **self._first_note}
        error = self._guard.take_error()
        if error:
            note["error"] = error
        with self._guard:
            self._journal.append([row | {"step": self._step, "rank": self._rank} for row in rows], note)
        self._step += 1
        self._has_stepped = True
        self._first_note = {}
        self._observer.begin_step(self._is_recorded())

    def _report_failure(self, note: dict[str, Any]) -> bool:
        """Log the step's fault if it is the run's first, and return whether it is."""
        fault = note.get("fault", {})
        is_scaler_overflow = note["skipped"] and fault.get("phase") in ("backward", "unknown")
        is_first_failure = bool(fault) and not self._observer.first_failure.is_past and not is_scaler_overflow
        if is_first_failure:
            _LOG.warning("%s", fault_text(self._step, fault))
        if is_first_failure or "origin" in fault:
            self._observer.first_failure.is_past = True
        return is_first_failure

    def _loss_value(self, loss: Any) -> float | None:
        """Return the step's loss, or None if it is unknown. A call that can never work raises at the first step."""
        try:
            if loss is None and self._observer.now.losses:
                return self._observer.now.unscaled_loss()
            return float(loss.detach() if isinstance(loss, Tensor) else loss)
        except (TypeError, ValueError, RuntimeError) as error:
            if self._has_stepped:
                return None
            if loss is None:
                raise NumstabError("No backward pass was seen in this step. Pass the loss to `step`.") from error
            raise NumstabError(f"The loss must be one number, and this {type(loss).__name__} is not.") from error

    def close(self) -> None:
        """Stop recording, and close the file.

        If the loop stopped at a NaN without ending that step, it is ended here.
        """
        with self._guard:
            if not self._closed and self._observer.is_failing():
                self.step(self._observer.now.unscaled_loss())
        self._closed = True
        self._hooks.remove()
        self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
