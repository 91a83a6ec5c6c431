"""Models that give a label to a text, to each of its tokens, to a picture or each of its pixels, or to a sound."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, share_of
from numstab_core.models.tasks.picking import Picked, classes_last
from numstab_core.models.tasks.scoring import LogitsSpec
from numstab_core.models.tasks.task import Metrics, Task, class_ends_with, sides
from numstab_core.numerics.arrays import as_array

_ENDINGS = ("Classification", "ClassificationWithTeacher", "ForSemanticSegmentation")


class ClassificationTask(Task):
    @classmethod
    def serves(cls, model: Any) -> bool:
        return class_ends_with(model, *_ENDINGS) and model.config.num_labels > 1

    @property
    def _kind(self) -> str | None:
        return getattr(self.companions.config, "problem_type", None)

    def reading(self, picked: Picked) -> LogitsSpec:
        """Only where the labels exclude one another is there a distribution for KL."""
        exclusive = self._kind not in ("regression", "multi_label_classification")
        return LogitsSpec(frozenset(["logits"] * exclusive))

    def observe(self, output: Any, batch: Batch) -> NDArray[Any] | None:
        if self._kind == "regression":
            return None
        logits = classes_last(self.pick([output], [batch])[0][1]).detach().flatten(0, -2)
        return as_array(logits > 0 if self._kind == "multi_label_classification" else logits.argmax(-1, keepdim=True))

    def choice_text(self, choice: int) -> str:
        return str(self.companions.config.id2label[choice])

    def metrics(self, tallies: Sequence[BatchMetrics]) -> Metrics:
        changed = [np.any(reference != candidate, -1) for reference, candidate in zip(*sides(tallies), strict=True)]
        return {"changed_labels": share_of(changed)} if changed else {}
