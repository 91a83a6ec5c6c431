"""Models that put labelled boxes round the things in a picture."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, mean_of, share_of
from numstab_core.models.tasks.picking import Picked, field
from numstab_core.models.tasks.scoring import LogitsSpec
from numstab_core.models.tasks.task import Metrics, Task, class_ends_with, sides
from numstab_core.numerics.arrays import as_array
from numstab_core.results.outcome import Metric

SHOWN_SCORE = 0.5  # transformers' default
MATCHED_SCORE = 0.45  # a box that only slips across the threshold is neither lost nor new
MATCHED_IOU = 0.5  # as in PASCAL VOC


class Boxes(NamedTuple):
    """Those of one picture, the surest first."""

    scores: NDArray[Any]
    labels: NDArray[Any]
    corners: NDArray[Any]  # left, top, right and bottom


class DetectionTask(Task):
    @classmethod
    def serves(cls, model: Any) -> bool:
        return class_ends_with(model, "ForObjectDetection")

    def reading(self, picked: Picked) -> LogitsSpec:
        return LogitsSpec(super().reading(picked).names, unit="prediction")

    def observe(self, output: Any, batch: Batch) -> list[Boxes] | None:
        logits, centred = field(output, "logits"), field(output, "pred_boxes")
        if logits is None or centred is None:
            return None
        # DETR has a last class for "no object". Its successors score each class by itself.
        has_no_object = logits.shape[-1] > self.companions.config.num_labels
        scores = logits.double().softmax(-1)[..., :-1] if has_no_object else logits.double().sigmoid()
        return list(map(_boxes, as_array(scores), as_array(centred.double())))

    def metrics(self, tallies: Sequence[BatchMetrics]) -> Metrics:
        reference, candidate = ([picture for batch in side for picture in batch] for side in sides(tallies))
        kept, known = list(map(_overlaps, reference, candidate)), list(map(_overlaps, candidate, reference))
        found = {"boxes": Metric(sum(map(len, kept)))}
        for name, overlaps in (("lost_boxes", kept), ("new_boxes", known)):
            if any(map(len, overlaps)):
                found[name] = share_of([each == 0 for each in overlaps])
        if matched := [each[each > 0] for each in kept if each.any()]:
            found["box_iou"] = mean_of(matched)
        return found


def _boxes(scores: NDArray[Any], centred: NDArray[Any]) -> Boxes:
    best = scores.max(1)
    order = np.argsort(-best, kind="stable")[: (best > MATCHED_SCORE).sum()]
    centres, halves = centred[order, :2], centred[order, 2:] / 2
    return Boxes(best[order], scores.argmax(1)[order], np.hstack([centres - halves, centres + halves]))


def _overlaps(shown: Boxes, others: Boxes) -> NDArray[np.float64]:
    """For each box that would be shown, its IoU with its match among the others, or 0. No box is matched twice."""
    free, found = np.ones(len(others.scores), bool), np.zeros((shown.scores > SHOWN_SCORE).sum())
    for index in range(len(found)):
        ious = _iou(shown.corners[index], others.corners) * (free & (others.labels == shown.labels[index]))
        if ious.max(initial=0) >= MATCHED_IOU:
            found[index], free[ious.argmax()] = ious.max(), False
    return found


def _iou(box: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return np.asarray(shared / union.clip(1e-300))
