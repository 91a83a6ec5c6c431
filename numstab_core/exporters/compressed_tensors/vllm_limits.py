"""Says which quantised folders vLLM cannot load, though transformers can. Nothing here loads torch.

The limits are those of vLLM 0.36, and `make test-vllm` checks them against it.
"""

from collections.abc import Iterable, Iterator

from numstab_core.engine.quantising.quantised_layers import Layer, LayerKind
from numstab_core.engine.quantising.schemes import Scheme, activations_name
from numstab_core.numerics.scaled.scale_rules import is_integer
from numstab_core.numerics.scaled.targets import ScaledFormat

LEFT_FOR_VLLM = "Left unquantised, so that vLLM can load the folder"
_CLASSIFIER_POOLER = "bert.pooler.dense"  # a plain torch layer in vLLM. Its embedding model has no pooler.
# Unquantised experts must be stored as stacks, which vLLM knows by other names where the projections have these.
_MIXTRAL_PROJECTIONS = (".w1", ".w2", ".w3")


def vllm_needs_unquantised(layer: Layer) -> bool:
    """Whether vLLM loads this layer in no scheme. It is quantised only if the user names it."""
    return layer.name == _CLASSIFIER_POOLER


def vllm_notes(choices: Iterable[tuple[Layer, Scheme]], unquantised_experts: Iterable[str]) -> list[str]:
    """A sentence for each limit of vLLM that these layers would meet in these schemes.

    `unquantised_experts` are the experts' matrices that get no scheme, by their names in the original's files.
    """
    notes = [note for layer, scheme in choices for note in _notes_on(layer, scheme)]
    if any(name.endswith(_MIXTRAL_PROJECTIONS) for name in unquantised_experts):
        notes.append("vLLM cannot load this model with its experts unquantised. For vLLM, give them int4 or int8.")
    return list(dict.fromkeys(notes))


def _notes_on(layer: Layer, scheme: Scheme) -> Iterator[str]:
    weights, inputs = layer.format_in(scheme.weights), scheme.activations
    assert isinstance(weights, ScaledFormat)
    assert inputs is None or isinstance(inputs, ScaledFormat)

    if vllm_needs_unquantised(layer):
        yield f"vLLM cannot load {layer.name} quantised. For vLLM, keep that layer as it is."
    if layer.part is LayerKind.EXPERTS:
        if not is_integer(weights.element):
            yield f"vLLM cannot load experts in {weights.name}. For vLLM, give them int4 or int8."
    elif inputs is None:
        if not _has_scheme_for_weights(weights):
            yield f"vLLM has no scheme for {weights.name} weights, and refuses a folder that has them."
        elif _is_mxfp4(weights):
            yield f"On Blackwell GPUs, vLLM also rounds the activations of {weights.name} layers, which adds error."
    else:
        pair = f"{weights.name} weights with {activations_name(inputs)} activations"
        if _is_for_hopper(weights, inputs):
            yield f"vLLM loads {pair} only on Hopper GPUs."
        elif not _has_scheme_for_pair(weights, inputs):
            yield f"vLLM has no scheme for {pair}. It refuses such a folder, or rounds the activations in another way."


def _has_scheme_for_weights(weights: ScaledFormat) -> bool:
    if is_integer(weights.element):
        return weights.span != "tensor"
    return not (_is_fp8(weights) and _has_groups(weights))


def _has_scheme_for_pair(weights: ScaledFormat, inputs: ScaledFormat) -> bool:
    if is_integer(weights.element):
        if not is_integer(inputs.element):
            return False
        if weights.bits == inputs.bits == 8:
            return not (weights.asymmetric or _has_groups(weights) or _has_groups(inputs))
        return not inputs.asymmetric and "tensor" not in (weights.span, inputs.span)
    if _is_fp8(weights):
        if weights.height > 1:
            return _is_fp8(inputs) and inputs.span == weights.span
        return _is_fp8(inputs) and not (_has_groups(weights) or _has_groups(inputs))
    if _is_mxfp4(weights):
        return _is_mxfp4(inputs) or (_is_fp8(inputs) and inputs.span != "tensor")
    return inputs.rule.has_tensor_scale  # NVFP4 takes only NVFP4


def _is_for_hopper(weights: ScaledFormat, inputs: ScaledFormat) -> bool:
    is_int4_in_groups = weights.element.name == "int4" and _has_groups(weights) and not weights.asymmetric
    return is_int4_in_groups and _is_fp8(inputs) and inputs.span == "channel"


def _has_groups(format: ScaledFormat) -> bool:
    """Whether each row is cut into runs that have a scale each."""
    return isinstance(format.span, int) and format.height == 1


def _is_fp8(format: ScaledFormat) -> bool:
    return format.element.name == "fp8_e4m3"


def _is_mxfp4(format: ScaledFormat) -> bool:
    return format.element.name == "e2m1" and not format.rule.has_tensor_scale
