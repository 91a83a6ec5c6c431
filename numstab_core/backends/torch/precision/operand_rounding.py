"""Rounds the operands of quantised layers as their ops run, so that no rounded copy of a large model is held."""

from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from torch import Tensor, nn

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.interception.layers.products import CacheUses, Factor, WeightOperand, WeightUses
from numstab_core.backends.torch.layers.layer_discovery import by_token, rows_first
from numstab_core.backends.torch.weights.lazy_tensors import LazyTensor, in_memory, offset_of
from numstab_core.engine.precision import LayerFormats, Operand, Precision, WeightLayout
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.casting import cast
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.scaled.grid import AnyGrid, nearest_grid, restored_grid, rounded_matrix
from numstab_core.numerics.scaled.targets import parse_scaled, parse_target

_MOST_HELD = 2  # rounded weights, unless the model is in memory anyway


@dataclass(frozen=True)
class RoundedCall:
    """A call of a quantised layer or of attention, with its operands rounded."""

    call: Call  # with all that is quantised rounded
    weights_only: Call  # with the activations left as they were
    use: WeightOperand | None  # None for attention
    activations: dict[Factor, Operand]  # the format of each one that was rounded


class LayerRounder:
    """Rounds the operands that a Precision's `layers` and `caches` name. An interceptor must show it every call."""

    def __init__(self, precision: Precision, model: nn.Module) -> None:
        self._precision = precision
        self._weights = WeightUses(model, precision.layers)
        self._caches = CacheUses()
        self._held: dict[str, Tensor] = {}  # rounded weights, by name

    def rounded(self, call: Call) -> RoundedCall | None:
        """The call with its quantised operands rounded, or None if it has none."""
        uses = self._weights.in_call(call)
        weights: dict[int, Tensor] = {}
        activations: dict[Factor, Operand] = {}
        for use in uses:
            formats = self._precision.layers[use.name]
            if formats.weights:
                weights[use.place] = self._weight(use, call, formats)
            if use.inputs and formats.inputs:
                activations[use.inputs] = formats.inputs
        cache_formats = self._precision.caches.get(call.key.site.module)
        if not uses and cache_formats:
            activations = {factor: cache_formats[side] for side, factor in self._caches.in_call(call).items()}
        if not uses and not activations:
            return None
        inputs = {
            factor.place: rounded_activations(call.operands[factor.place], factor.axis, operand)
            for factor, operand in activations.items()
        }
        return RoundedCall(
            call=_with_operands(call, weights | inputs),
            weights_only=_with_operands(call, weights),
            use=uses[0] if uses else None,
            activations=activations,
        )

    def _weight(self, use: WeightOperand, call: Call, formats: LayerFormats) -> Tensor:
        """The same view of the rounded weight as the call has of the weight itself."""
        if use.is_computed:
            return rounded_weight(use.weight.contiguous(), formats)
        if use.name not in self._held:
            weight, round_it = use.weight, partial(rounded_weight, use.weight, formats)
            if isinstance(weight, LazyTensor):
                self._held = dict(list(self._held.items())[1 - _MOST_HELD :])
                round_it = partial(weight.made_once, (formats.weights, formats.form, formats.rounded_in), round_it)
            self._held[use.name] = round_it()
        view = call.operands[use.place]
        offset = offset_of(view) - offset_of(use.weight)
        rounded = self._held[use.name].as_strided(view.shape, view.stride(), offset)
        if isinstance(view, LazyTensor):  # whose products are the faster
            return LazyTensor(rounded, [], view.placement)
        return rounded


def _with_operands(call: Call, replacements: dict[int, Tensor]) -> Call:
    """The call with the operands at these positions replaced."""
    positions = count()
    return call.mapped(lambda tensor: replacements.get(next(positions), tensor))


def _rounded(matrix: Tensor, operand: Operand) -> Tensor:
    wide = as_array(matrix.to(torch.promote_types(matrix.dtype, torch.float32)))
    return torch.from_numpy(rounded_matrix(wide, parse_target(operand.format), operand.range, FORMATS[operand.scales]))


def rounded_activations(values: Tensor, axis: int, operand: Operand) -> Tensor:
    """The activations rounded to the operand's format, in their own type. `axis` has the channels."""
    if not values.numel():
        return values
    rounded = _rounded(by_token(in_memory(values.detach()), axis), operand)
    return rounded.view(values.movedim(axis, -1).shape).movedim(-1, axis).to(values.device, values.dtype)


def rounded_weight(weight: Tensor, formats: LayerFormats) -> Tensor:
    """A copy of the weight that is rounded to its format, in the weight's own type and laid out as it is."""
    assert formats.weights
    result = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device)
    if formats.form == WeightLayout.AS_STORED:
        return result.copy_(torch.from_numpy(cast(in_memory(weight.detach()), formats.weights.format)))
    for index, matrix in enumerate(rows_first(result, formats.form)):
        if formats.rounded_in:
            _, rounded = rounded_with_grid(weight, formats, index)
        else:
            rounded = _rounded(matrix_of(weight, formats.form, index), formats.weights)
        matrix.copy_(rounded.view(matrix.shape))
    return result


def matrix_of(weight: Tensor, form: str, index: int) -> Tensor:
    """One of a weight's matrices, in memory."""
    matrix: Tensor = in_memory(rows_first(weight.detach(), form)[index])
    return matrix.flatten(1)


def rounded_with_grid(weight: Tensor, formats: LayerFormats, index: int) -> tuple[AnyGrid, Tensor]:
    """Rounds one of a weight's matrices to a scaled format. Returns its grid, and its values on that grid.

    A matrix that `store_rounded` has written to a file is read from there.
    """
    assert formats.weights
    format = parse_scaled(formats.weights.format)
    if formats.rounded_in:
        grid, rounded = restored_grid(format, load_file(f"{formats.rounded_in}.{index}"))
        return grid, torch.from_numpy(rounded)
    matrix = as_array(matrix_of(weight, formats.form, index).float())
    grid = nearest_grid(matrix, format, formats.weights.range, FORMATS[formats.weights.scales])
    return grid, torch.from_numpy(grid.rounded(matrix))


def store_rounded(rounded_in: str, index: int, grid: AnyGrid, rounded: Tensor) -> None:
    """Writes a rounded matrix and its grid to a file, for `rounded_with_grid` to read back."""
    arrays = grid.stored(as_array(rounded))
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, f"{rounded_in}.{index}")
