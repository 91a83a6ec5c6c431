"""Models that put labelled boxes round the things in a picture."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, mean_of, share_of
from numstab_core.models.tasks.outputs.picking import NamedTensors, output_field, tensors_named
from numstab_core.models.tasks.outputs.scoring import LogitsSpec
from numstab_core.models.tasks.task import Metrics, Task, class_ends_with, observations_by_side
from numstab_core.numerics.arrays import as_array
from numstab_core.results.outputs.outcome import Metric

SHOWN_SCORE = 0.5  # transformers' default
MATCHED_SCORE = 0.45  # a box that only slips across the threshold is neither lost nor new
MATCHED_IOU = 0.5  # as in PASCAL VOC


class Boxes(NamedTuple):
    """The boxes that a detector found in one picture, the surest first."""

    scores: NDArray[Any]
    labels: NDArray[Any]
    corners: NDArray[Any]  # left, top, right and bottom


class DetectionTask(Task):
    """Measures how many of a detector's boxes are lost or new, and how far the others move."""

    @classmethod
    def serves(cls, model: Any) -> bool:
        return class_ends_with(model, "ForObjectDetection")

    def logits_spec(self, picked: NamedTensors) -> LogitsSpec:
        softmax = all(map(self._has_no_object, tensors_named(picked, "logits")))
        return LogitsSpec(super().logits_spec(picked).names, unit="prediction", softmax=softmax)

    def _has_no_object(self, logits: Tensor) -> bool:
        """Whether the last class is "no object", as in DETR. Its successors score each class by itself."""
        return bool(logits.shape[-1] > self.processors.config.num_labels)

    def observe(self, output: Any, batch: Batch) -> list[Boxes] | None:
        """The boxes of each picture in the batch."""
        logits = output_field(output, "logits")
        centred = output_field(output, "pred_boxes")
        if logits is None or centred is None:
            return None
        scores = logits.double().softmax(-1)[..., :-1] if self._has_no_object(logits) else logits.double().sigmoid()
        return list(map(_boxes, as_array(scores), as_array(centred.double())))

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        reference, candidate = (
            [picture for batch in side for picture in batch] for side in observations_by_side(batch_metrics)
        )
        of_reference = list(map(_overlaps, reference, candidate))
        of_candidate = list(map(_overlaps, candidate, reference))
        metrics = {"boxes": Metric(sum(map(len, of_reference)))}
        for name, pictures in (("lost_boxes", of_reference), ("new_boxes", of_candidate)):
            if any(map(len, pictures)):
                metrics[name] = share_of([overlaps == 0 for overlaps in pictures])
        matched = [overlaps[overlaps > 0] for overlaps in of_reference if overlaps.any()]
        if matched:
            metrics["box_iou"] = mean_of(matched)
        return metrics


def _boxes(scores: NDArray[Any], centred: NDArray[Any]) -> Boxes:
    """The boxes that score enough to be matched. `centred` has each one's centre, width and height."""
    best_scores = scores.max(1)
    order = np.argsort(-best_scores, kind="stable")[: (best_scores > MATCHED_SCORE).sum()]
    centres = centred[order, :2]
    half_sizes = centred[order, 2:] / 2
    corners = np.hstack([centres - half_sizes, centres + half_sizes])
    return Boxes(scores=best_scores[order], labels=scores.argmax(1)[order], corners=corners)


def _overlaps(boxes: Boxes, others: Boxes) -> NDArray[np.float64]:
    """For each box that would be shown, its IoU with its match among the others, or 0. No box is matched twice."""
    is_unmatched = np.ones(len(others.scores), bool)
    overlaps = np.zeros((boxes.scores > SHOWN_SCORE).sum())
    for index in range(len(overlaps)):
        can_match = is_unmatched & (others.labels == boxes.labels[index])
        ious = _iou(boxes.corners[index], others.corners) * can_match
        if ious.max(initial=0) >= MATCHED_IOU:
            overlaps[index] = ious.max()
            is_unmatched[ious.argmax()] = False
    return overlaps


def _iou(box: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    """A box's intersection over union with each of the others."""
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return np.asarray(shared / union.clip(1e-300))
