"""Joins quantised weights with their scales, so that they read as the values they stand for. See docs/quantised.md."""

from collections.abc import Callable
from dataclasses import replace

from numstab_core.files.quantised import finding
from numstab_core.files.quantised.config import QuantisationConfig
from numstab_core.files.quantised.entries import decoded_tensor, for_activations, left_unread, unknown_layout
from numstab_core.files.quantised.finding import Entries
from numstab_core.files.quantised.layouts import (
    awq,
    bitsandbytes,
    compressed_tensors,
    gguf_nvfp4,
    gptq,
    modelopt,
    mxfp4_blocks,
    scaled_fp8,
)
from numstab_core.files.quantised.stored_weight import FP8, DecodedWeight, StoredWeight, UnknownLayoutError
from numstab_core.files.tensor import Tensor

SCALE_SUFFIX = "_scale"  # under which `convert` writes a scale

Decoder = Callable[[StoredWeight, QuantisationConfig], DecodedWeight]

_BY_METHOD: dict[str, Decoder] = {
    "compressed-tensors": compressed_tensors.decode,
    "modelopt": modelopt.decode,
    "gptq": gptq.decode,
    "awq": awq.decode,
}
# The methods that multiply fp8 by its scale and do nothing else. Another may divide by it, or rotate the weight.
_MULTIPLYING_FP8 = ("", "fp8", "fbgemm_fp8", "mxfp8", "numstab")
# GPT-2's layers hold [inputs, outputs], and these tools pack them as the linear layer that does the same.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")
_PACKING_AS_LINEAR = (gptq.decode, awq.decode, bitsandbytes.decode)


def dequantised(entries: Entries, config: QuantisationConfig) -> Entries:
    """The same entries under the same keys, but each weight's codes hold its values, and its scales are gone.

    A decoded tensor's own name is that of the original weight. What cannot be decoded is kept whole, as unread.
    """
    result = dict(entries)
    weights = list(finding.stored_weights(entries, config.is_given))
    if not weights and not config.method:
        return result
    names: set[str] = set()
    for weight in weights:
        codes = weight.parts[weight.codes].name
        try:
            if weight.name in names or (weight.name != codes and weight.name in entries):
                raise UnknownLayoutError(f"{weight.name} is stored as well")
            tensor = decoded_tensor(weight.name, _decode(weight, config), list(weight.parts.values()))
        except UnknownLayoutError as error:
            result |= {part.name: left_unread(part, unknown_layout(str(error))) for part in weight.parts.values()}
            continue
        for part in weight.parts.values():
            if part.name != codes:
                del result[part.name]
        result[codes] = tensor
        names.add(weight.name)

    for name, entry in result.items():
        if isinstance(entry, Tensor) and entry is entries[name]:
            if finding.is_for_activations(name):
                result[name] = for_activations(entry)
            elif finding.is_for_a_weight(name):
                result[name] = left_unread(entry, unknown_layout("this scale has no quantised weight beside it"))
    return result


def _decode(weight: StoredWeight, config: QuantisationConfig) -> DecodedWeight:
    decoder = _choose_decoder(weight, config)
    decoded = decoder(weight, config)
    is_conv1d = config.model_type in _CONV1D_MODELS and weight.name.removesuffix(".weight").endswith(_CONV1D_LAYERS)
    if is_conv1d and decoder in _PACKING_AS_LINEAR and len(decoded.values.shape) == 2:
        return replace(decoded, values=decoded.values.transposed())
    return decoded


def _choose_decoder(weight: StoredWeight, config: QuantisationConfig) -> Decoder:
    """Choose the layout that decodes a weight.

    Some tensors say all that is needed themselves. Others look alike in layouts that differ, and then the config
    decides.
    """
    codes = weight.parts[weight.codes]
    if isinstance(codes, Tensor) and codes.quantised:
        return gguf_nvfp4.decode
    if bitsandbytes.wrote(weight):
        return bitsandbytes.decode
    if weight.codes == "blocks":
        return mxfp4_blocks.decode
    if config.method in _BY_METHOD:
        return _BY_METHOD[config.method]
    if weight.codes_type in FP8 and config.method in _MULTIPLYING_FP8:
        return scaled_fp8.decode
    if config.method == "auto-round":
        return awq.decode if config.settings.get("packing_format") == awq.AUTO_ROUND_PACKING else gptq.decode
    if config.method:
        raise UnknownLayoutError(f"numstab does not read this form of {config.method:.40}")
    raise UnknownLayoutError("no quantisation config lies beside it; open the folder that has its config.json")
