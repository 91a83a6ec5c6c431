"""The recorder, for Hugging Face's Trainer."""

import logging
import os
from typing import Any

from transformers import TrainerCallback

from numstab_core.base.errors import NumstabError
from numstab_core.training.recording.recorder import Recorder, record
from numstab_core.training.recording.stacks import unwrapped_optimizer


class RecorderCallback(TrainerCallback):
    """Records a Trainer's run to `path`, with the options of `record`.

        trainer = Trainer(model, args, train_dataset=data, callbacks=[RecorderCallback("train.numstab")])

    A step is one update, however many batches it accumulates, and has the Trainer's own number. A run that resumes
    from a checkpoint goes on from that checkpoint's step. Any other is a new run in the same file.
    """

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._path = path
        self._options = options
        self._recorder: Recorder | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._close()  # a run that raised has had no end
        options = {"first_step": state.global_step + 1} | self._options
        self._recorder = record(parts["model"], self._path, unwrapped_optimizer(parts.get("optimizer")), **options)
        self._recorder.counts_from = 1

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._recorder:
            try:
                self._recorder.step()
            except NumstabError as error:
                logging.getLogger("numstab").warning("numstab left out a step. %s", error)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._close()

    def _close(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._recorder = None
