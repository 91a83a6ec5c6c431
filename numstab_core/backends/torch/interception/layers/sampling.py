"""Keeps, on disk, what goes into each layer and what its result means to the output."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.interception.layers.products import WeightOperand, WeightUses, experts_of
from numstab_core.backends.torch.interception.recorded.block_calls import ReferenceValue
from numstab_core.backends.torch.interception.recorded.keeping import ValueKeeper
from numstab_core.backends.torch.interception.recorded.reference import RecordedReference
from numstab_core.backends.torch.layers.layer_discovery import by_token
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.engine.ops.op_records import OpKey
from numstab_core.engine.quantising.quantised_layers import Layer, LayerKind

_BYTES_OF_A_VALUE = 2  # bf16, whose own error is far below that of any format that is scored


@dataclass(frozen=True)
class LayerSample:
    """What went into one matrix, and the gradients of what came out, with a row for each token that met it."""

    inputs: Tensor
    gradients: Tensor
    batches: Tensor  # the number of each row's batch, in rising order

    def rows(self, chosen: slice | Tensor) -> "LayerSample":
        """The sample with only these tokens."""
        return LayerSample(self.inputs[chosen], self.gradients[chosen], self.batches[chosen])


@dataclass(frozen=True)
class VocabularySample:
    """What an embedding or a head has met. Its vocabulary's side is too wide to keep for each token.

    An error e in one of its rows costs that row's share times the sum of (e . direction)**2 over the directions.
    """

    directions: Tensor  # for a lookup, the gradient of its result; for a head, its input times its gradient's size
    row_shares: Tensor


def has_vocabulary(layer: Layer) -> bool:
    return layer.part in (LayerKind.EMBEDDING, LayerKind.HEAD)


def sampled_bytes(layer: Layer) -> int:
    """The bytes that one token adds to a layer's sample."""
    _, outputs, inputs = layer.matrices
    return _BYTES_OF_A_VALUE * (inputs + (inputs if has_vocabulary(layer) else outputs))


def thinning(tokens: int, about: int) -> int:
    """One batch in this many is read, where `about` tokens are enough."""
    return max(round(tokens / about), 1)


class _Rows(NamedTuple):
    """Describes the rows that one call of a layer added to its file."""

    batch: int
    matrices: Tensor  # which one each row met
    input_width: int  # the columns after these hold the gradients
    width: int
    start: int  # in the file


class LayerSamples:
    """The samples of all layers, in a file for each. The quantizer adds them by batch, and reads them by layer."""

    def __init__(self, folder: Path, layers: Sequence[Layer], ties: Mapping[str, str]) -> None:
        """`ties` has further names of the layers' weights, whose uses count as the layer's own."""
        self._files = {layer.weight: folder / f"sample-{index}" for index, layer in enumerate(layers)}
        self._owners = {name: name for name in self._files}
        self._owners |= {name: weight for name, weight in ties.items() if weight in self._files}
        self._row_energies = {layer.weight: torch.zeros(layer.matrices[1]) for layer in layers if has_vocabulary(layer)}
        self._rows: defaultdict[str, list[_Rows]] = defaultdict(list)
        self.shares: list[float] = []  # of each batch in the output's error

    @property
    def names(self) -> Collection[str]:
        return self._owners.keys()

    def only(self, layer: Layer) -> "LayerSamples":
        """What it takes to read one layer's sample, which is little enough to send to a worker."""
        samples = copy.copy(self)
        samples.forget_all_but(layer)
        return samples

    def forget_all_but(self, layer: Layer) -> None:
        name = layer.weight
        self._files, self._owners = {name: self._files[name]}, {}
        self._rows = defaultdict(list, {name: self._rows[name]} if self.has(name) else {})
        self._row_energies = {name: self._row_energies[name]} if has_vocabulary(layer) else {}

    def has(self, name: str) -> bool:
        return name in self._rows

    def add(self, reference: RecordedReference, share: float) -> None:
        """Adds one batch, which was recorded with a ProductKeeper. `share` is its share of the output's error."""
        assert isinstance(reference.keeper, ProductKeeper)
        self.shares.append(share)
        for key, use, inputs, matrices in reference.keeper.products:
            gradient = reference.gradient(key)
            if gradient is None:
                gradient = torch.zeros(reference.ops[key].shape)
            name, gradients = self._owners[use.name], by_token(gradient.cpu(), use.output_axis)
            values = reference.value_of(inputs).cpu()
            input_rows = by_token(values, use.inputs.axis) if use.inputs else values.flatten()
            if name in self._row_energies:
                directions = self._directions(self._row_energies[name], input_rows, gradients, share)
                self._append(name, directions, gradients[:, :0], matrices)
            else:
                self._append(name, input_rows, gradients, matrices)

    @staticmethod
    def _directions(row_energies: Tensor, inputs: Tensor, gradients: Tensor, share: float) -> Tensor:
        """A VocabularySample's directions for one call, whose energy is also added to the rows that it belongs to."""
        squares = gradients.square().nan_to_num_(0, 0, 0)
        if not inputs.is_floating_point():  # the tokens that were looked up
            row_energies.index_add_(0, inputs, squares.sum(1), alpha=share)
            return gradients
        row_energies.addmv_(squares.T, inputs.square().sum(1), alpha=share)
        return inputs * squares.sum(1, keepdim=True).sqrt()

    def _append(self, name: str, inputs: Tensor, gradients: Tensor, matrices: Tensor) -> None:
        rows = torch.cat([inputs.bfloat16(), gradients.bfloat16()], 1).nan_to_num_(0, 0, 0)
        with self._files[name].open("ab") as file:
            batch = len(self.shares) - 1
            self._rows[name].append(_Rows(batch, matrices, inputs.shape[1], width=rows.shape[1], start=file.tell()))
            file.write(rows.view(torch.int16).numpy().data)

    def of(self, name: str, matrix: int, about: int | None = None) -> LayerSample | VocabularySample | None:
        """Reads the sample of one of a weight's matrices. None if no input has reached it.

        If it has far more than `about` tokens, only every few batches are read, and they stand for the others too.
        """
        calls = [call for call in self._rows.get(name, ()) if (call.matrices == matrix).any()]
        if not calls:
            return None
        met = sorted({call.batch for call in calls})
        tokens = sum(int((call.matrices == matrix).sum()) for call in calls)
        chosen = met[:: thinning(tokens, about)] if about else met
        rows, batches = self._read(name, matrix, set(chosen))
        width = calls[0].input_width
        of_each = torch.tensor(self.shares)
        shares = of_each[batches, None] / of_each.sum() * (of_each[met].sum() / of_each[chosen].sum())
        if name in self._row_energies:
            energies = self._row_energies[name]
            return VocabularySample(rows.float().mul_(shares.sqrt()), (energies / energies.sum()).nan_to_num_(0))
        gradients = rows[:, width:].float().mul_(shares.sqrt())
        return LayerSample(inputs=rows[:, :width].float(), gradients=gradients, batches=batches)

    def _read(self, name: str, matrix: int, batches: Collection[int]) -> tuple[Tensor, Tensor]:
        """The rows that met a matrix in these batches, and the batch of each."""
        rows, numbers = [], []
        for call in self._rows[name]:
            met_it = call.matrices == matrix
            if call.batch in batches and met_it.any():
                first, last = met_it.nonzero()[[0, -1], 0].tolist()  # an expert's rows lie together
                offset = call.start + first * call.width * _BYTES_OF_A_VALUE
                stored = np.fromfile(self._files[name], np.int16, (last + 1 - first) * call.width, offset=offset)
                span = torch.from_numpy(stored).view(torch.bfloat16).view(-1, call.width)
                rows.append(span if len(span) == met_it.sum() else span[met_it[first : last + 1]])
                numbers.append(torch.full((len(rows[-1]),), call.batch))
        return torch.cat(rows), torch.cat(numbers)


class ProductKeeper(ValueKeeper):
    """A ValueKeeper that keeps only the inputs and the results of the layers with these weights."""

    def __init__(
        self, names: Collection[str], model: nn.Module, device: torch.device, differentiate: bool, room: float
    ) -> None:
        super().__init__(model, device, differentiate, 2 * room)  # its few gradients leave their room to the values
        self._weights = WeightUses(model, names)
        self.products: list[tuple[OpKey, WeightOperand, ReferenceValue, Tensor]] = []  # with each row's matrix

    def handle(self, call: Call) -> Any:
        for use in self._weights.in_call(call):
            if call.op == "embedding":
                tokens = next(
                    tensor for tensor in tensors_in((call.args, call.kwargs)) if not tensor.is_floating_point()
                )
                self.products.append((call.key, use, self.keep(tokens), torch.zeros(tokens.numel(), dtype=torch.long)))
            if not use.inputs:
                continue
            inputs = call.operands[use.inputs.place]
            if inputs.numel():
                matrices = experts_of(call, use, inputs.numel() // inputs.shape[use.inputs.axis])
                self.products.append((call.key, use, self.keep(inputs), matrices))
        return super().handle(call)

    def needs(self, call: Call) -> bool:
        return bool(self.products) and self.products[-1][0] == call.key

    def forget(self) -> None:
        self.products.clear()
        super().forget()
