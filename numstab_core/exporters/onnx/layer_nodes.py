"""Builds the nodes and constants that compute one quantised layer, in each of its forms."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.graph import Graph, Node, unique
from numstab_core.backends.onnx.library import FLOAT, onnx
from numstab_core.backends.onnx.quantised.rounding import RoundedLayer, static_grid
from numstab_core.backends.torch.precision.operand_rounding import rounded_with_grid
from numstab_core.engine.precision import Operand, WeightLayout
from numstab_core.exporters.onnx.layer_forms import LayerForm, form_of
from numstab_core.numerics.scaled.grid import Grid

CONTRIB = "com.microsoft"
_AXES_BECAME_AN_INPUT = 18  # the opset, for ReduceMax and ReduceMin
_IN_FP32, _IN_INT8 = 1, 4  # MatMulNBits' accuracy levels, which say how it takes its inputs
_LEAST_PEAK = 1e-30  # of a token, so that one of zeros has a scale too
_LARGEST_BIAS = 2**30  # as a code, which leaves the other half of int32 for the sum


@dataclass(frozen=True)
class Codes:
    """A rounded matrix as (codes - zeros) * scales, with the axes row, group and column."""

    codes: NDArray[np.int8]
    scales: NDArray[np.float32]
    zeros: NDArray[np.int8] | None  # None in a symmetric format
    bits: int

    @staticmethod
    def of(rounded: RoundedLayer) -> "Codes":
        grid, values = rounded_with_grid(rounded.layer.weight_tensor(), rounded.formats, 0)
        assert isinstance(grid, Grid)
        shape = (len(values), grid.scales.shape[1], 1)
        scales = np.broadcast_to(grid.scales[..., None], shape).astype(np.float32)
        zeros = grid.zeros[..., None].astype(np.int8) if grid.zeros.size else None
        steps = np.rint(values.numpy().reshape(*shape[:2], -1) / scales)
        return Codes((steps if zeros is None else steps + zeros).astype(np.int8), scales, zeros, grid.format.bits)

    def unsigned(self, codes: NDArray[np.int8]) -> NDArray[np.uint8]:
        """Codes or zeros, counted from the lowest code."""
        return codes.view(np.uint8) + np.uint8(2 ** (self.bits - 1))


def _in_pairs(nibbles: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Packs neighbours along the last axis into bytes, the first of them low."""
    if nibbles.shape[-1] % 2:
        nibbles = np.concatenate([nibbles, np.zeros_like(nibbles[..., :1])], -1)
    return np.asarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4)


class NewConstants:
    """The initializers that quantised layers add to a model, and the names that are taken in it."""

    def __init__(self, taken_names: set[str]) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self.taken_names = taken_names
        self._names: dict[str, str] = {}

    def add(self, name: str, values: Any) -> str:
        """Store the values, unless they have been under this name. Returns the name that they have in the model."""
        if name not in self._names:
            self._names[name] = unique(name, self.taken_names)
            self.arrays[self._names[name]] = np.asarray(values)
        return self._names[name]


class LayerNodes:
    """Collects the nodes of one body. Layers that have the same input share the work of rounding it."""

    def __init__(self, graph: Graph, opset: int, constants: NewConstants) -> None:
        self.nodes: list[Any] = []
        self._graph = graph
        self._opset = opset
        self._constants = constants
        self._prepared: dict[Hashable, tuple[str, ...]] = {}  # what has been made of an input, by what was asked for

    def add_layer(self, node: Node, rounded: RoundedLayer, codes: Codes) -> None:
        """Add what stands for one of the layer's nodes. Its result keeps its name, and its main node the node's."""
        form = form_of(rounded)
        if form is LayerForm.LOOKUP:
            self._lookup(node, rounded, codes)
        elif form is LayerForm.STATIC:
            self._static_convolution(node, rounded, codes)
        elif form is LayerForm.WEIGHTS_ONLY:
            self._with_inputs(node, [node.inputs[0], self._whole_weight(node, rounded, codes), *node.inputs[2:]])
        else:
            multiply = self._dynamic_product if form is LayerForm.DYNAMIC else self._product_in_blocks
            self._finish_product(node, multiply(node, rounded, codes))

    def round_last_result(self, operand: Operand) -> None:
        """Put the result of the node that was added last on a static grid, for all its readers."""
        outputs = self.nodes[-1].output
        name = outputs[0]
        outputs[0] = unique(f"{name}_unrounded", self._constants.taken_names)
        self._through_uint8(outputs[0], name, operand)
        self.nodes[-1].output[0] = name
        self._prepared[name, operand] = (name,)

    def _op(self, op: str, inputs: list[str], name: str, **attributes: Any) -> str:
        """Add a node, and return the name of its result, which is also the node's."""
        name = unique(name, self._constants.taken_names)
        self.nodes.append(onnx.helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def _with_inputs(self, node: Node, inputs: list[str]) -> None:
        written = onnx.NodeProto(name=node.name, input=inputs, output=node.outputs)
        written.MergeFrom(node.proto)
        self.nodes.append(written)

    def _number(self, value: float) -> str:
        return self._constants.add(f"number_{value:g}", np.float32(value))

    # Linear layers

    def _smoothed(self, node: Node, rounded: RoundedLayer) -> str:
        """The node's input, with its outlier channels made smaller."""
        name, smoothing = node.inputs[0], rounded.formats.smoothing
        if smoothing and (name, smoothing) not in self._prepared:
            factors = self._constants.add(f"{rounded.layer.name}_smoothing", 1 / np.array(smoothing, np.float32))
            self._prepared[name, smoothing] = (self._op("Mul", [name, factors], f"{node.name}_smoothed"),)
        return self._prepared[name, smoothing][0] if smoothing else name

    def _by_token(self, node: Node, name: str) -> tuple[str, ...]:
        """The names of an input's codes, scale and zero point once each token is divided by its peak, and the peaks'.

        DynamicQuantizeLinear alone has one scale for a whole batch, so one large token would blur all the others.
        """
        if (name, "by token") not in self._prepared:
            operands, axes = [name], {"axes": [-1]}
            if self._opset >= _AXES_BECAME_AN_INPUT:
                operands, axes = [name, self._constants.add("last_axis", np.array([-1]))], {}
            highest = self._op("ReduceMax", operands, f"{node.name}_max", **axes)
            lowest = self._op("ReduceMin", operands, f"{node.name}_min", **axes)
            depth = self._op("Neg", [lowest], f"{node.name}_depth")
            peaks = self._op("Max", [highest, depth, self._number(_LEAST_PEAK)], f"{node.name}_peak")
            factors = self._op("Reciprocal", [peaks], f"{node.name}_factor")
            levelled = self._op("Mul", [name, factors], f"{node.name}_levelled")
            self._op("DynamicQuantizeLinear", [levelled], f"{node.name}_codes")
            outputs = self.nodes[-1].output
            outputs.extend(unique(f"{node.name}_{part}", self._constants.taken_names) for part in ("step", "zero"))
            self._prepared[name, "by token"] = (*outputs, peaks)
        return self._prepared[name, "by token"]

    def _dynamic_product(self, node: Node, rounded: RoundedLayer, codes: Codes) -> str:
        inputs, input_scale, zero, peaks = self._by_token(node, self._smoothed(node, rounded))
        stem = rounded.layer.name
        weights = self._constants.add(f"{stem}_quantized", codes.codes[:, 0].T)
        scales = self._constants.add(f"{stem}_scale", codes.scales.ravel())
        weight_zero = self._constants.add(f"{stem}_zero_point", np.int8(0))
        sums = self._op("MatMulInteger", [inputs, weights, zero, weight_zero], f"{node.name}_sums")
        self.nodes[-1].name = node.name
        as_floats = self._op("Cast", [sums], f"{node.name}_floats", to=FLOAT)
        steps = self._op("Mul", [input_scale, scales], f"{node.name}_steps")
        return self._op("Mul", [self._op("Mul", [as_floats, steps], f"{node.name}_scaled"), peaks], f"{node.name}_out")

    def _product_in_blocks(self, node: Node, rounded: RoundedLayer, codes: Codes) -> str:
        def packed(signed: NDArray[np.int8]) -> NDArray[np.uint8]:
            return _in_pairs(codes.unsigned(signed)) if codes.bits == 4 else codes.unsigned(signed)

        stem = rounded.layer.name
        rows, groups, block_size = codes.codes.shape
        inputs = [
            self._smoothed(node, rounded),
            self._constants.add(f"{stem}_blocks", packed(codes.codes)),
            self._constants.add(f"{stem}_scales", codes.scales[..., 0]),
        ]
        if codes.zeros is not None:
            inputs.append(self._constants.add(f"{stem}_zero_points", packed(codes.zeros[..., 0])))
        sizes = {"K": groups * block_size, "N": rows, "bits": codes.bits, "block_size": block_size}
        level = _IN_INT8 if rounded.formats.inputs else _IN_FP32
        product = self._op("MatMulNBits", inputs, f"{node.name}_out", domain=CONTRIB, accuracy_level=level, **sizes)
        self.nodes[-1].name = node.name
        return product

    def _finish_product(self, node: Node, product: str) -> None:
        """Add what a Gemm does beyond its product, and give the last result the node's own name for it."""
        if node.attribute("alpha", 1) != 1:
            alpha = self._constants.add(f"{node.name}_alpha", np.float32(node.attribute("alpha")))
            product = self._op("Mul", [product, alpha], f"{node.name}_times_alpha")
        for bias in filter(None, node.inputs[2:]):
            if node.attribute("beta", 1) != 1:
                beta = self._constants.add(f"{node.name}_beta", np.float32(node.attribute("beta")))
                bias = self._op("Mul", [bias, beta], f"{node.name}_times_beta")
            self._op("Add", [product, bias], f"{node.name}_biased")
        self.nodes[-1].output[0] = node.outputs[0]

    # Convolutions

    def _through_uint8(self, value: str, stem: str, operand: Operand) -> str:
        assert operand.range
        scale, zero = static_grid(operand.range)
        stem = unique(f"{stem}_uint8", self._constants.taken_names)
        grid = [self._constants.add(f"{stem}_scale", scale), self._constants.add(f"{stem}_zero_point", zero)]
        codes = self._op("QuantizeLinear", [value, *grid], f"{stem}_codes")
        return self._op("DequantizeLinear", [codes, *grid], f"{stem}_values")

    def _static_convolution(self, node: Node, rounded: RoundedLayer, codes: Codes) -> None:
        name, operand = node.inputs[0], rounded.formats.inputs
        assert operand
        assert operand.range
        if (name, operand) not in self._prepared:
            self._prepared[name, operand] = (self._through_uint8(name, name, operand),)
        input_scale, _ = static_grid(operand.range)
        biases = [self._graph.weights[self._graph.stored_as(bias)[0]] for bias in node.inputs[2:] if bias]

        # A bias is counted in steps of both scales, so a nearly dead channel needs a larger one for it to fit.
        own_scales = scales = codes.scales.ravel()
        for bias in biases:
            scales = np.maximum(own_scales, abs(bias) / input_scale / _LARGEST_BIAS)
        scales = np.maximum(scales, np.finfo(np.float32).smallest_normal / input_scale)
        weights = np.rint(codes.codes[:, 0] * (own_scales / scales)[:, None]).reshape(rounded.layer.weight.shape)
        inputs = [*self._prepared[name, operand], self._dequantised(f"{node.name}_weight", weights, np.int8, scales)]
        for bias in biases:
            steps = scales * input_scale
            inputs.append(self._dequantised(f"{node.name}_bias", np.rint(bias / steps), np.int32, steps))
        self._with_inputs(node, inputs)

    def _dequantised(self, stem: str, codes: NDArray[Any], dtype: type[np.integer[Any]], scales: NDArray[Any]) -> str:
        parts = {"quantized": codes.astype(dtype), "scale": scales.astype(np.float32)}
        if dtype is np.int8:
            parts["zero_point"] = np.zeros(len(scales), dtype)
        inputs = [self._constants.add(f"{stem}_{part}", values) for part, values in parts.items()]
        return self._op("DequantizeLinear", inputs, stem, axis=0)

    # Weights that are turned back into floats

    def _unpacked(self, node: Node, stem: str, codes: Codes, indices: str | None = None) -> str:
        """The matrix as floats, by row, group and column. With `indices`, only those rows are read."""

        def stored(part: str, values: NDArray[Any]) -> str:
            name = self._constants.add(f"{stem}_{part}", values)
            if indices:
                name = self._op("Gather", [name, indices], f"{node.name}_{part}_rows")
            if values.dtype == np.float32:
                return name
            return self._op("Cast", [name], f"{node.name}_{part}_floats", to=FLOAT)

        zeros = codes.zeros
        if codes.bits == 4:  # a group's first half is in the low nibbles
            low_half, high_half = np.split(codes.unsigned(codes.codes), 2, -1)
            pairs, sixteen = stored("nibbles", low_half | high_half << 4), self._number(16)
            high = self._op("Floor", [self._op("Div", [pairs, sixteen], f"{node.name}_over_16")], f"{node.name}_high")
            low = self._op(
                "Sub", [pairs, self._op("Mul", [high, sixteen], f"{node.name}_times_16")], f"{node.name}_low"
            )
            steps = self._op("Concat", [low, high], f"{node.name}_unsigned", axis=-1)
            steps = self._op("Sub", [steps, self._number(8)], f"{node.name}_signed")
        else:
            steps = stored("codes", codes.codes)
        if zeros is not None:
            steps = self._op("Sub", [steps, stored("zeros", zeros)], f"{node.name}_centred")
        return self._op("Mul", [steps, stored("scales", codes.scales)], f"{node.name}_groups")

    def _lookup(self, node: Node, rounded: RoundedLayer, codes: Codes) -> None:
        indices, stem = node.inputs[1], rounded.layer.name
        rows = self._unpacked(node, stem, codes, indices)
        width = self._constants.add(f"{stem}_width", np.array(rounded.layer.weight.shape[1:]))
        index_shape = self._op("Shape", [indices], f"{node.name}_index_shape")
        shape = self._op("Concat", [index_shape, width], f"{node.name}_shape", axis=0)
        self.nodes.append(onnx.helper.make_node("Reshape", [rows, shape], node.outputs, node.name))

    def _whole_weight(self, node: Node, rounded: RoundedLayer, codes: Codes) -> str:
        layer = rounded.layer
        axes = list(range(layer.weight.ndim))
        has_outputs_second = layer.layer.form is WeightLayout.COLUMNS
        if has_outputs_second:
            axes[:2] = 1, 0
        shape = self._constants.add(f"{layer.name}_shape", np.array(layer.weight.shape)[axes])
        weight = self._op("Reshape", [self._unpacked(node, layer.name, codes), shape], f"{node.name}_weight")
        return self._op("Transpose", [weight], f"{node.name}_transposed", perm=axes) if has_outputs_second else weight
