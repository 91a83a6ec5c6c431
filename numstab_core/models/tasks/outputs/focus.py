"""Points a trace at one slice of the output, whose error a mean over the rest would drown."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.slices.of_values import by_example
from numstab_core.models.tasks.outputs import logits
from numstab_core.models.tasks.outputs.picking import NamedTensors, classes_last, tensors_named
from numstab_core.results.outputs.slices import OutputSlice, SliceMeasure


@dataclass(frozen=True)
class Focus:
    """A slice of one batch's output. A scorer adds its error to the harm, and probes it."""

    part: OutputSlice
    batch: Batch

    def lies_in(self, batch: Batch) -> bool:
        """Whether it is in this batch's output, and has an error that gradients can follow."""
        return batch is self.batch and self.part.measure is not SliceMeasure.CHANGED

    def measured(self, reference: NamedTensors, candidate: NamedTensors) -> OutputSlice:
        """The slice with the error that this candidate has in it."""
        expected, actual = self._cut_from(reference), self._cut_from(candidate)
        if self.part.measure is SliceMeasure.KL:
            kl, _, _ = logits.compare_logits(expected, actual)
            return replace(self.part, error=float(kl.mean()))
        errors = (actual.double() - expected.double()).nan_to_num(0, 0, 0)
        return replace(self.part, error=float(errors.square().mean()) / (self.part.variance or 1))

    def probe(self, reference: NamedTensors, live: NamedTensors, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The slice of the `live` output, with a gradient for which (gradient . error)**2 estimates its error."""
        expected = self._cut_from(reference)
        noise = torch.randn(expected.shape, generator=generator).to(expected.device, expected.dtype)
        if self.part.measure is SliceMeasure.KL:
            return self._cut_from(live), logits.shape_as_kl(noise, expected, len(expected))
        return self._cut_from(live), noise / math.sqrt(expected.numel() * self.part.variance or 1)

    def _cut_from(self, picked: NamedTensors) -> Tensor:
        tensor = tensors_named(picked, self.part.output)[self.part.item]
        if self.part.measure is SliceMeasure.KL:
            rows = classes_last(tensor)
            return rows.reshape(-1, rows.shape[-1])[self.part.region]
        values: Tensor = by_example(tensor)[self.part.region]
        return values
