"""NVIDIA ModelOpt's export: fp8, int8, int4, NVFP4 and MXFP4, all under the weight's own name."""

from dataclasses import replace

from numstab_core.files.quantised.config import ConfigSection, QuantisationConfig, section
from numstab_core.files.quantised.layouts import scaled_fp8
from numstab_core.files.quantised.lazy_array import unpacked
from numstab_core.files.quantised.scales import (
    MX_BLOCK,
    NV_BLOCK,
    fp4_values,
    in_blocks,
    in_named_format,
    per_block,
    scale_of,
    scaled,
    signed,
)
from numstab_core.files.quantised.stored_weight import (
    FP8,
    POWERS_OF_TWO,
    WIDE_FLOATS,
    DecodedWeight,
    StoredWeight,
    UnknownLayoutError,
    positive,
)

_SMOOTHING = "pre_quant_scale"


def decode(weight: StoredWeight, config: QuantisationConfig) -> DecodedWeight:
    settings = settings_for(weight.name, config.settings)
    algorithm = str(settings.get("quant_algo")).upper()
    if algorithm not in _BY_ALGORITHM:
        raise UnknownLayoutError(f"numstab does not read ModelOpt's {algorithm:.40}")
    rest = {key: part for key, part in weight.parts.items() if key != _SMOOTHING}
    decoded = _BY_ALGORITHM[algorithm](replace(weight, parts=rest), settings)
    if _SMOOTHING not in weight.parts:
        return decoded
    # The layer multiplies its inputs by this, which is the same as multiplying the weight's columns.
    shape = decoded.values.shape
    columns = per_block(scale_of(weight, _SMOOTHING, WIDE_FLOATS), shape, (*shape[:-1], 1)[: len(shape)])
    return replace(decoded, values=scaled(decoded.values, columns))


def settings_for(name: str, settings: ConfigSection) -> ConfigSection:
    """The settings for one weight. A mixed checkpoint lists each layer, or a module that holds several."""
    layers = section(settings, "quantized_layers")
    module = name.rpartition("/")[2].rpartition(".")[0]
    while module:
        layer_settings = section(layers, module)
        if layer_settings:
            return layer_settings
        module = module.rpartition(".")[0]
    return settings


def _group_size(settings: ConfigSection, default: int | None = None) -> int:
    """The length of a group. config.json keeps it where compressed-tensors would."""
    weights = section(section(section(settings, "config_groups"), "group_0"), "weights")
    return positive(settings.get("group_size") or weights.get("group_size") or default, "group_size")


def _fp8(weight: StoredWeight, _settings: ConfigSection) -> DecodedWeight:
    return scaled_fp8.decode(weight, QuantisationConfig())


def _fp8_blocks(weight: StoredWeight, settings: ConfigSection) -> DecodedWeight:
    return scaled_fp8.decode(
        weight, QuantisationConfig(settings={"weight_block_size": [_group_size(settings, 128)] * 2})
    )


def _int8(weight: StoredWeight, _settings: ConfigSection) -> DecodedWeight:
    weight.allow_only("weight", "weight_scale")
    codes = weight.array("weight", ["int8"], rank=2)
    lengths = 1, codes.shape[1]
    scales = per_block(scale_of(weight, "weight_scale", WIDE_FLOATS), codes.shape, lengths)
    return in_blocks(scaled(codes, scales), "int8", lengths)


def _int4(weight: StoredWeight, settings: ConfigSection) -> DecodedWeight:
    """Decode int4, of which each byte holds two rows' values in one column."""
    weight.allow_only("weight", "weight_scale")
    packed = weight.array("weight", ["uint8"], rank=2)
    lengths = (1, _group_size(settings))
    codes = signed(unpacked(packed.transposed(), 8, 4, 2 * packed.shape[0]), 4).transposed()
    scales = per_block(scale_of(weight, "weight_scale", WIDE_FLOATS), codes.shape, lengths)
    return in_blocks(scaled(codes, scales), "int4", lengths)


def _nvfp4(weight: StoredWeight, settings: ConfigSection) -> DecodedWeight:
    weight.allow_only("weight", "weight_scale", "weight_scale_2")
    codes = fp4_values(weight.array("weight", ["uint8"], rank=2))
    inner, outer = scale_of(weight, "weight_scale", FP8[:1]), scale_of(weight, "weight_scale_2", WIDE_FLOATS)
    scales = scaled(inner, per_block(outer, inner.shape, inner.shape))
    return in_named_format(scaled(codes, per_block(scales, codes.shape, (1, _group_size(settings, NV_BLOCK)))), "nvfp4")


def _mxfp4(weight: StoredWeight, _settings: ConfigSection) -> DecodedWeight:
    weight.allow_only("weight", "weight_scale")
    codes = fp4_values(weight.array("weight", ["uint8"], rank=2))
    scales = per_block(scale_of(weight, "weight_scale", POWERS_OF_TWO), codes.shape, (1, MX_BLOCK))
    return in_named_format(scaled(codes, scales), "mxfp4")


_BY_ALGORITHM = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8"), _fp8),
    "FP8_PB_WO": _fp8_blocks,
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), _int8),
    "W4A16_AWQ": _int4,
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"), _nvfp4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), _mxfp4),
}
