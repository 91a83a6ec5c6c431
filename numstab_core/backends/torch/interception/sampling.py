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
from numstab_core.engine.op_records import OpKey

BYTES_OF_A_VALUE = 2  # bf16, whose own error is far below that of any format that is scored


@dataclass(frozen=True)
class Sample:
    """Of one matrix, with a row for each token that met it."""

    inputs: Tensor
    gradients: Tensor
    batches: Tensor  # the number of each row's batch, in rising order

    def rows(self, chosen: slice | Tensor) -> "Sample":
        return Sample(self.inputs[chosen], self.gradients[chosen], self.batches[chosen])


class _Rows(NamedTuple):
    batch: int
    matrices: Tensor  # which one each row met
    inputs: int  # its width


class Samples:
    """They come batch by batch, and are read layer by layer."""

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
        """Of one batch, which was recorded with a ProductKeeper."""
        assert isinstance(reference.keeper, ProductKeeper)
        self.shares.append(share)
        for key, use, inputs, matrices in reference.keeper.products:
            assert use.inputs
            gradient = reference.gradient(key)
            gradients = by_token(
                torch.zeros(reference.ops[key].shape) if gradient is None else gradient, use.output_axis
            )
            self._append(use.name, by_token(reference.value_of(inputs), use.inputs.axis), gradients, matrices)

    def _append(self, name: str, inputs: Tensor, gradients: Tensor, matrices: Tensor) -> None:
        self._rows[name].append(_Rows(len(self.shares) - 1, matrices, inputs.shape[1]))
        rows = torch.cat([inputs.bfloat16(), gradients.bfloat16()], 1).nan_to_num_(0, 0, 0)
        with self._files[name].open("ab") as file:
            file.write(rows.cpu().view(torch.int16).numpy().data)

    def of(self, name: str, matrix: int) -> Sample | None:
        """None if no input has reached it."""
        if not (parts := self._rows.get(name)):
            return None
        batches = torch.cat([torch.full_like(part.matrices, part.batch) for part in parts])
        if not (own := torch.cat([part.matrices for part in parts]) == matrix).any():
            return None
        stored = np.memmap(self._files[name], np.int16, "r").reshape(len(own), -1)
        rows, width = torch.from_numpy(np.asarray(stored[own.numpy()])).view(torch.bfloat16), parts[0].inputs
        shares = torch.tensor(self.shares)[batches[own], None] / sum(self.shares)
        return Sample(rows[:, :width].float(), rows[:, width:].float().mul_(shares.sqrt()), batches[own])


class ProductKeeper(ValueKeeper):
    """Also keeps the inputs of the layers with these weights."""

    def __init__(self, names: Collection[str], model: nn.Module, *settings: Any) -> None:
        super().__init__(model, *settings)
        self._weights = WeightUses(model, names)
        self.products: list[tuple[OpKey, WeightUse, ReferenceValue, Tensor]] = []  # with each row's matrix

    def handle(self, call: Call) -> Any:
        for use in self._weights.in_call(call):
            if use.inputs and (inputs := call.operands[use.inputs.place]).numel():
                matrices = experts_of(call, use, inputs.numel() // inputs.shape[use.inputs.axis])
                self.products.append((call.key, use, self.keep(inputs), matrices))
        return super().handle(call)

    def forget(self) -> None:
        self.products.clear()
        super().forget()
