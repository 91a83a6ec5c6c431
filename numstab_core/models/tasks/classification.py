"""Models that give a label to a text, to each of its tokens, to a picture or each of its pixels, or to a sound."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, share_of
from numstab_core.models.tasks.outputs.picking import NamedTensors, classes_last
from numstab_core.models.tasks.outputs.scoring import LogitsSpec
from numstab_core.models.tasks.task import Metrics, Task, class_ends_with, observations_by_side
from numstab_core.numerics.arrays import as_array

_ENDINGS = ("Classification", "ClassificationWithTeacher", "ForSemanticSegmentation")


class ClassificationTask(Task):
    """Measures how many of a classifier's labels change."""

    @classmethod
    def serves(cls, model: Any) -> bool:
        return class_ends_with(model, *_ENDINGS) and model.config.num_labels > 1

    @property
    def _problem_type(self) -> str | None:
        return getattr(self.processors.config, "problem_type", None)

    def logits_spec(self, picked: NamedTensors) -> LogitsSpec:
        """The output counts as logits only where the labels exclude one another, since KL needs a distribution."""
        if self._problem_type in ("regression", "multi_label_classification"):
            return LogitsSpec(frozenset())
        return LogitsSpec(frozenset(["logits"]))

    def observe(self, output: Any, batch: Batch) -> NDArray[Any] | None:
        """A row for each prediction: its label, or whether each label applies if several can."""
        if self._problem_type == "regression":
            return None
        _, first_output = self.pick([output], [batch])[0]
        logits = classes_last(first_output).detach().flatten(0, -2)
        if self._problem_type == "multi_label_classification":
            return as_array(logits > 0)
        return as_array(logits.argmax(-1, keepdim=True))

    def choice_text(self, choice: int) -> str:
        return str(self.processors.config.id2label[choice])

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        changed = [
            np.any(reference != candidate, -1)
            for reference, candidate in zip(*observations_by_side(batch_metrics), strict=True)
        ]
        return {"changed_labels": share_of(changed)} if changed else {}
