"""Rounds a quantised layer's operands and result as its node runs. The product itself is in fp32."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from numstab_core.backends.onnx.quantised.layers import GraphLayer
from numstab_core.backends.torch.interception.layers.layer_harms import spread_of_tokens, spread_of_weight
from numstab_core.backends.torch.layers.layer_discovery import by_token
from numstab_core.backends.torch.precision.operand_rounding import rounded_activations, rounded_weight
from numstab_core.engine.ops.op_records import LayerRecord, RoundedSide
from numstab_core.engine.precision import LayerFormats, Operand
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.scaled.grid import Range

STATIC_UINT8 = "uint8"  # the format of activations between QuantizeLinear and DequantizeLinear
_HIGHEST_CODE = 255
_SMALLEST_STEP = FP32.smallest_normal**0.5  # so that its product with a weight's scale is still a normal number


def static_grid(seen: Range) -> tuple[np.float32, np.uint8]:
    """The scale and the zero point with which uint8 covers a range that includes 0."""
    low, high = seen
    scale = np.float32(max((high - low) / _HIGHEST_CODE, _SMALLEST_STEP))
    return scale, np.uint8(round(-low / scale))


@dataclass(frozen=True)
class RoundedLayer:
    """A graph's layer with its formats. A CastPlan has one for each quantised node."""

    layer: GraphLayer
    formats: LayerFormats

    def weight(self) -> NDArray[np.float32]:
        """The rounded weight, laid out as the node takes it."""
        return rounded_weight(self.layer.weight_tensor(), self.formats).numpy()

    def inputs(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.formats.smoothing:
            values = values / np.array(self.formats.smoothing, np.float32)
        return self._rounded(values, self.formats.inputs)

    def result(self, values: NDArray[Any]) -> NDArray[Any]:
        return self._rounded(values, self.formats.result)

    def _rounded(self, values: NDArray[Any], operand: Operand | None) -> NDArray[Any]:
        if operand is None:
            return values
        if operand.format != STATIC_UINT8:
            rounded = rounded_activations(torch.tensor(values), self.layer.channel_axis, operand)
            return np.ascontiguousarray(rounded.numpy())
        assert operand.range
        scale, zero = static_grid(operand.range)
        steps = np.rint(values / scale).clip(-int(zero), _HIGHEST_CODE - int(zero))
        return np.asarray(steps * scale)

    def record(self, first_operand: NDArray[Any]) -> LayerRecord:
        """What the layer's operands look like, for a trace. Their harms are left at 0, for experiments to fill in."""
        formats = self.formats
        spread = spread_of_weight(self.layer.weight_tensor(), formats)
        weights = RoundedSide(formats.weights.format if formats.weights else None, harm=0.0, spread=spread)
        if self.layer.is_lookup:
            return LayerRecord(self.layer.name, weights, inputs=None)
        spread = spread_of_tokens(by_token(torch.tensor(first_operand), self.layer.channel_axis), formats.inputs)
        inputs = RoundedSide(formats.inputs.format if formats.inputs else None, harm=0.0, spread=spread)
        return LayerRecord(self.layer.name, weights, inputs)
