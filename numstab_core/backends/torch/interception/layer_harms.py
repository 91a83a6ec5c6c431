"""Splits a quantised product's error between its weights and its inputs, and notes what each looks like."""

from torch import Tensor

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.layer_discovery import by_token, rows_first
from numstab_core.backends.torch.lazy_tensors import extremes, in_memory
from numstab_core.backends.torch.precision.operand_rounding import RoundedCall
from numstab_core.engine.op_records import LayerRecord, RoundedSide
from numstab_core.engine.precision import LayerFormats, Operand, Precision
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.scaled.spread import Spread, spread_of
from numstab_core.numerics.scaled.targets import parse_target

_MOST_ROWS, _MOST_TOKENS = 32, 128  # that are looked at, which is enough as it only chooses the words of a finding


def layer_record(
    precision: Precision, call: Call, rounded: RoundedCall, errors: tuple[Tensor, Tensor], gradient: Tensor | None
) -> LayerRecord:
    """`errors` are those of the result: from the weights, and from the inputs.

    A weight's error is the same for all tokens, so it adds up over them before it is squared. An input's reaches all
    of a token's outputs, and adds up over those.
    """
    use, harms = rounded.use, [0.0, 0.0]
    if gradient is not None and gradient.dim():
        axis = max(use.output_axis if use else -1, -gradient.dim())
        parts = (by_token((gradient * error).nan_to_num(0, 0, 0), axis) for error in errors)
        harms = [float(part.sum(along).double().square().sum()) for along, part in enumerate(parts)]
    factors = ({use.inputs: None} if use and use.inputs else {}) | rounded.activations
    tokens = ((by_token(in_memory(call.operands[each.place]), each.axis), own) for each, own in factors.items())
    sides = [RoundedSide(_name(own), harms[1], _of_tokens(rows, own)) for rows, own in tokens if rows.numel()]
    inputs = max(sides, key=lambda side: side.spread.peak, default=None)
    if use is None:
        return LayerRecord(call.key.site.module, None, inputs)
    formats = precision.layers[use.name]
    weights = RoundedSide(_name(formats.weights), harms[0], _of_weight(use.weight, formats))
    return LayerRecord(use.name, weights, inputs)


def _name(operand: Operand | None) -> str | None:
    return operand.format if operand else None


def _spread(rows: Tensor, operand: Operand | None, whole: Tensor) -> Spread:
    low, high = map(float, extremes(whole).nan_to_num(0, 0, 0))
    format = parse_target(operand.format) if operand else None
    return spread_of(as_array(rows.double()), format, (operand and operand.range) or (low, high))


def _of_tokens(tokens: Tensor, operand: Operand | None) -> Spread:
    """Evenly spaced ones, and the largest."""
    places = [*range(0, len(tokens), -(-len(tokens) // _MOST_TOKENS)), int(tokens.abs().amax(1).argmax())]
    return _spread(tokens[sorted(set(places))], operand, tokens)


def _of_weight(weight: Tensor, formats: LayerFormats) -> Spread:
    matrix = rows_first(weight.detach(), formats.form)[0]
    return _spread(in_memory(matrix[:: -(-len(matrix) // _MOST_ROWS)]).flatten(1), formats.weights, weight)
