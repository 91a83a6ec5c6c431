"""Which of onnxruntime's kernels a layer gets in a scheme, and so how its operands are rounded."""

from enum import Enum, auto

from numstab_core.backends.onnx.graph import Graph
from numstab_core.backends.onnx.quantised.layers import GraphLayer, outside_layers
from numstab_core.backends.onnx.quantised.rounding import STATIC_UINT8, RoundedLayer
from numstab_core.engine.precision import LayerFormats, Operand
from numstab_core.engine.quantising.quantised_layers import Calibration
from numstab_core.engine.quantising.schemes import Scheme
from numstab_core.exporters.onnx.writable_formats import uses_integer_kernels
from numstab_core.numerics.scaled.targets import ScaledFormat, parse_scaled

_BLOCK_SIZES = (16, 32, 64, 128, 256)  # that MatMulNBits takes
# Without VNNI, an x86 processor adds two products of a uint8 and an int8 in 16 bits, which saturate unless the weights
# have 7 bits. Weights in uint8 would be safe too, but take up to twice the time.
_NEVER_SATURATES = "int7"


class LayerForm(Enum):
    """The nodes that stand for a quantised layer."""

    DYNAMIC = auto()  # MatMulInteger, on inputs that get a scale for each token as the graph runs
    BLOCKS = auto()  # MatMulNBits
    STATIC = auto()  # a Conv between QuantizeLinear and DequantizeLinear, which becomes QLinearConv
    LOOKUP = auto()  # a Gather of codes, and one of their scales
    WEIGHTS_ONLY = auto()  # the node as it was, with weights that onnxruntime unpacks as it loads the file


def form_of(rounded: RoundedLayer) -> LayerForm:
    layer, formats = rounded.layer, rounded.formats
    assert formats.weights
    if layer.is_lookup:
        return LayerForm.LOOKUP
    if layer.is_linear and parse_scaled(formats.weights.format).span in _BLOCK_SIZES:
        return LayerForm.BLOCKS
    if formats.inputs:
        return LayerForm.DYNAMIC if layer.is_linear else LayerForm.STATIC
    return LayerForm.WEIGHTS_ONLY


def weight_format(layer: GraphLayer, scheme: Scheme) -> ScaledFormat | None:
    """The format that the layer's weights get in a scheme. None for an odd row in 4 bits, which cannot be packed."""
    format = layer.layer.format_in(scheme.weights)
    assert isinstance(format, ScaledFormat)
    if layer.is_lookup and format.bits == 8:
        return parse_scaled("int8:channel")
    return None if format.bits == 4 and layer.layer.matrices[2] % 2 else format


def formats_in_onnx(layer: GraphLayer, graph: Graph, scheme: Scheme, calibration: Calibration) -> LayerFormats:
    """How the layer is rounded in a file that has it in this scheme, for which it must have a `weight_format`."""
    format = weight_format(layer, scheme)
    assert format
    weights, inputs, result = format.name, None, None
    if uses_integer_kernels(scheme) and not layer.is_lookup:
        has_one_scale_a_row = format.bits == 8 and not format.asymmetric and isinstance(format.span, str)
        if layer.is_linear and format.span in _BLOCK_SIZES:
            inputs = Operand(f"int8:group{format.span}")
        elif layer.is_linear and has_one_scale_a_row:
            weights, inputs = f"{_NEVER_SATURATES}:{format.span}", Operand("int8:channel")
        elif has_one_scale_a_row and _can_be_static(layer, graph, calibration):
            weights = f"{_NEVER_SATURATES}:{format.span}"
            inputs = Operand(STATIC_UINT8, calibration.inputs[layer.name])
            result = Operand(STATIC_UINT8, calibration.results[layer.name])
    return LayerFormats(Operand(weights), inputs, form=layer.layer.form.value, result=result)


def stored_format(formats: LayerFormats) -> str:
    """The name of the format that a layer's weights are stored in. Codes of 7 bits lie in bytes."""
    assert formats.weights
    return formats.weights.format.replace(_NEVER_SATURATES, "int8")


def _can_be_static(layer: GraphLayer, graph: Graph, calibration: Calibration) -> bool:
    """Whether it is a convolution that an input has reached, and whose bias can be stored as integers."""
    biases = (name for node in layer.nodes for name in node.inputs[2:] if name)
    return layer.name in calibration.results and all(graph.stored_as(name)[0] in graph.weights for name in biases)


def unquantised_notes(graph: Graph) -> list[str]:
    """A sentence on the weights that belong to no layer, if they are many."""
    outside = outside_layers(graph)
    if outside is None:
        return []
    share, node = outside
    advice = " If an optimiser fused it, quantise the graph from before that." if node.proto.domain else ""
    return [
        f"{share:.0%} of the bytes stay in fp32, in nodes that numstab cannot quantise, such as {node.site}.{advice}"
    ]
