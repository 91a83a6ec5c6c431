"""Splits a quantised product's error between its weights and its inputs, and notes what each looks like."""

import math

from torch import Tensor

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.interception.layers.products import Factor
from numstab_core.backends.torch.layers.layer_discovery import by_token, rows_first
from numstab_core.backends.torch.precision.operand_rounding import RoundedCall
from numstab_core.backends.torch.weights.lazy_tensors import extremes, in_memory
from numstab_core.engine.ops.op_records import LayerRecord, RoundedSide
from numstab_core.engine.precision import LayerFormats, Operand, Precision
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.scaled.spread import MagnitudeSpread, spread_of
from numstab_core.numerics.scaled.targets import parse_target

# So many of a weight's rows and of an input's tokens are looked at. They only choose the words of a finding.
_MOST_ROWS = 32
_MOST_TOKENS = 128


def layer_record(
    precision: Precision,
    call: Call,
    rounded: RoundedCall,
    error_from_weights: Tensor,
    error_from_inputs: Tensor,
    gradient: Tensor | None,
) -> LayerRecord:
    """Describes both operands of a quantised product, with the harm of each. The errors are those of its result.

    A weight's error is the same for all tokens, so it adds up over them before it is squared. An input's reaches all
    of a token's outputs, and adds up over those.
    """
    use = rounded.use
    weights_harm = inputs_harm = 0.0
    if gradient is not None and gradient.dim():
        axis = max(use.output_axis if use else -1, -gradient.dim())
        weights_harm = _harm(by_token(gradient * error_from_weights, axis), adds_up_along=0)
        inputs_harm = _harm(by_token(gradient * error_from_inputs, axis), adds_up_along=1)

    input_formats: dict[Factor, Operand | None] = {use.inputs: None} if use and use.inputs else {}
    input_formats.update(rounded.activations)
    sides = []
    for factor, operand in input_formats.items():
        tokens = by_token(in_memory(call.operands[factor.place]), factor.axis)
        if tokens.numel():
            sides.append(RoundedSide(_name(operand), inputs_harm, spread_of_tokens(tokens, operand)))
    inputs = max(sides, key=lambda side: side.spread.peak, default=None)
    if use is None:
        return LayerRecord(call.key.site.module, weights=None, inputs=inputs)
    formats = precision.layers[use.name]
    weights = RoundedSide(_name(formats.weights), weights_harm, spread_of_weight(use.weight, formats))
    return LayerRecord(use.name, weights=weights, inputs=inputs)


def _harm(effects: Tensor, adds_up_along: int) -> float:
    """The harm of errors with these effects on the output, given with a row for each token."""
    return float(effects.nan_to_num(0, 0, 0).sum(adds_up_along).double().square().sum())


def _name(operand: Operand | None) -> str | None:
    return operand.format if operand else None


def _spread(rows: Tensor, operand: Operand | None, whole: Tensor) -> MagnitudeSpread:
    """How the values of some rows of the `whole` tensor lie within the operand's format."""
    low, high = map(float, extremes(whole).nan_to_num(0, 0, 0))
    format = parse_target(operand.format) if operand else None
    return spread_of(as_array(rows.double()), format, (operand and operand.range) or (low, high))


def spread_of_tokens(tokens: Tensor, operand: Operand | None) -> MagnitudeSpread:
    """The spread of some evenly spaced tokens, and of the largest."""
    spaced = range(0, len(tokens), math.ceil(len(tokens) / _MOST_TOKENS))
    largest = int(tokens.abs().amax(1).argmax())
    return _spread(tokens[sorted({*spaced, largest})], operand, tokens)


def spread_of_weight(weight: Tensor, formats: LayerFormats) -> MagnitudeSpread:
    """The spread of some evenly spaced rows of the weight's first matrix."""
    matrix = rows_first(weight.detach(), formats.form)[0]
    rows = matrix[:: math.ceil(len(matrix) / _MOST_ROWS)]
    return _spread(in_memory(rows).flatten(1), formats.weights, weight)
