"""Keeps, on disk, what goes into each layer and what its result means to the output."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from numstab_core.backends.torch.interception.block_calls import ReferenceValue
from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.interception.keeping import ValueKeeper
from numstab_core.backends.torch.interception.products import WeightUse, WeightUses, experts_of
from numstab_core.backends.torch.interception.reference import RecordedReference
from numstab_core.backends.torch.layer_discovery import by_token
from numstab_core.engine.ops.op_records import OpKey

BYTES_OF_A_VALUE = 2  # bf16, whose own error is far below that of any format that is scored


@dataclass(frozen=True)
class LayerSample:
    """What went into one matrix, and the gradients of what came out, with a row for each token that met it."""

    inputs: Tensor
    gradients: Tensor
    batches: Tensor  # the number of each row's batch, in rising order

    def rows(self, chosen: slice | Tensor) -> "LayerSample":
        """The sample with only these tokens."""
        return LayerSample(self.inputs[chosen], self.gradients[chosen], self.batches[chosen])


class _Rows(NamedTuple):
    """Describes the rows that one call of a layer added to its file."""

    batch: int
    matrices: Tensor  # which one each row met
    input_width: int  # the columns after these hold the gradients


class LayerSamples:
    """The samples of all layers, in a file for each. The quantizer adds them by batch, and reads them by layer."""

    def __init__(self, folder: Path, names: Collection[str]) -> None:
        self._files = {name: folder / f"sample-{index}" for index, name in enumerate(names)}
        self._rows: defaultdict[str, list[_Rows]] = defaultdict(list)
        self.shares: list[float] = []  # of each batch in the output's error

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    def has(self, name: str) -> bool:
        return name in self._rows

    def add(self, reference: RecordedReference, share: float) -> None:
        """Adds one batch, which was recorded with a ProductKeeper. `share` is its share of the output's error."""
        assert isinstance(reference.keeper, ProductKeeper)
        self.shares.append(share)
        for key, use, inputs, matrices in reference.keeper.products:
            assert use.inputs
            gradient = reference.gradient(key)
            if gradient is None:
                gradient = torch.zeros(reference.ops[key].shape)
            input_rows = by_token(reference.value_of(inputs), use.inputs.axis)
            self._append(use.name, input_rows, by_token(gradient, use.output_axis), matrices)

    def _append(self, name: str, inputs: Tensor, gradients: Tensor, matrices: Tensor) -> None:
        self._rows[name].append(_Rows(batch=len(self.shares) - 1, matrices=matrices, input_width=inputs.shape[1]))
        rows = torch.cat([inputs.bfloat16(), gradients.bfloat16()], 1).nan_to_num_(0, 0, 0)
        with self._files[name].open("ab") as file:
            file.write(rows.cpu().view(torch.int16).numpy().data)

    def of(self, name: str, matrix: int) -> LayerSample | None:
        """Reads the sample of one of a weight's matrices. None if no input has reached it."""
        calls = self._rows.get(name)
        if not calls:
            return None
        met_it = torch.cat([call.matrices for call in calls]) == matrix
        if not met_it.any():
            return None
        batches = torch.cat([torch.full_like(call.matrices, call.batch) for call in calls])[met_it]
        stored = np.memmap(self._files[name], np.int16, "r").reshape(len(met_it), -1)
        rows = torch.from_numpy(np.asarray(stored[met_it.numpy()])).view(torch.bfloat16)
        width = calls[0].input_width
        shares = torch.tensor(self.shares)[batches, None] / sum(self.shares)
        gradients = rows[:, width:].float().mul_(shares.sqrt())
        return LayerSample(inputs=rows[:, :width].float(), gradients=gradients, batches=batches)


class ProductKeeper(ValueKeeper):
    """A ValueKeeper that also keeps the inputs of the layers with these weights."""

    def __init__(
        self, names: Collection[str], model: nn.Module, device: torch.device, differentiate: bool, room: float
    ) -> None:
        super().__init__(model, device, differentiate, room)
        self._weights = WeightUses(model, names)
        self.products: list[tuple[OpKey, WeightUse, ReferenceValue, Tensor]] = []  # with each row's matrix

    def handle(self, call: Call) -> Any:
        for use in self._weights.in_call(call):
            if not use.inputs:
                continue
            inputs = call.operands[use.inputs.place]
            if inputs.numel():
                matrices = experts_of(call, use, inputs.numel() // inputs.shape[use.inputs.axis])
                self.products.append((call.key, use, self.keep(inputs), matrices))
        return super().handle(call)

    def forget(self) -> None:
        self.products.clear()
        super().forget()
