"""The tasks that a Hugging Face model can have."""

from pathlib import Path
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.models.tasks.images import ImageTask
from numstab_core.models.tasks.task import PretrainedTask
from numstab_core.models.tasks.text import TextTask

TASKS: tuple[type[PretrainedTask], ...] = (ImageTask, TextTask)  # the first that serves a model is its task


def task_for(model: Any, folder: Path, label: str) -> PretrainedTask:
    for task in TASKS:
        if task.serves(model):
            return task(model, folder, label)
    raise NumstabError(f"{label} takes {model.main_input_name}, which numstab cannot make. Pass them to ns.trace.")
