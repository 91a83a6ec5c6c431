"""GPTQ: qweight packs the inputs into int32 down each column, and qzeros the outputs along each row."""

from functools import partial

from numstab_core.files.quantised.config import ConfigSection, QuantisationConfig, sections
from numstab_core.files.quantised.layouts.gptq_zero_points import restored_zero_points
from numstab_core.files.quantised.lazy_array import as_floats, unpacked
from numstab_core.files.quantised.scales import in_blocks, per_block, per_group, scaled
from numstab_core.files.quantised.stored_weight import (
    WIDE_FLOATS,
    DecodedWeight,
    StoredWeight,
    UnknownLayoutError,
    by_the_scheme_that_fits,
    positive,
)

# The first version stores each zero point less one. The last three are AutoRound's names.
_VERSIONS = {"gptq": 1, "gptq_v2": 2, "auto_round:auto_gptq": 1, "auto_round:gptqmodel": 2, "auto_round": 2}
_SCHEME_KEYS = ("bits", "group_size", "desc_act")


def decode(weight: StoredWeight, config: QuantisationConfig) -> DecodedWeight:
    weight.allow_only("qweight", "qzeros", "scales", "g_idx")
    keys = ["packing_format"] if config.method == "auto-round" else ["checkpoint_format", "format"]
    named = next((config.settings[key] for key in keys if config.settings.get(key)), config.method)
    packing = "marlin" if config.settings.get("is_marlin_format") else str(named).lower()
    if packing not in _VERSIONS:
        raise UnknownLayoutError(f"numstab does not read GPTQ packed as {packing:.40}")
    return by_the_scheme_that_fits(schemes_in(config), partial(_decode, weight, config, _VERSIONS[packing]))


def schemes_in(config: QuantisationConfig) -> list[ConfigSection]:
    """The settings for the model, and each different one for some of its layers."""
    overrides = [{}, *sections(config.settings, "dynamic"), *sections(config.settings, "extra_config")]
    schemes = [{key: override.get(key, config.settings.get(key)) for key in _SCHEME_KEYS} for override in overrides]
    return list({repr(scheme): scheme for scheme in schemes}.values())


def group_length(scheme: ConfigSection, inputs: int) -> int:
    return inputs if scheme["group_size"] == -1 else min(positive(scheme["group_size"], "group_size"), inputs)


def _decode(weight: StoredWeight, config: QuantisationConfig, version: int, scheme: ConfigSection) -> DecodedWeight:
    bits = positive(scheme["bits"], "bits", most=8)
    words = weight.array("qweight", ["int32"], rank=2)
    inputs, outputs = words.shape[0] * 32 // bits, words.shape[1]
    length = group_length(scheme, inputs)
    groups = -(-inputs // length)
    scales = as_floats(weight.array("scales", WIDE_FLOATS, (groups, outputs))).transposed()
    zero_words = weight.array("qzeros", ["int32"], (groups, -(-outputs * bits // 32)))
    if version == 1:
        zero_codes, assumption = restored_zero_points(zero_words, bits, outputs, config.settings)
    else:
        zero_codes, assumption = unpacked(zero_words, 32, bits, outputs), ""
    zeros = as_floats(zero_codes).transposed()
    codes = unpacked(words.transposed(), 32, bits, inputs)
    if "g_idx" in weight.parts or scheme["desc_act"]:
        spread = partial(per_group, groups=weight.array("g_idx", ["int32", "int64"], (inputs,)))
    else:
        spread = partial(per_block, shape=codes.shape, lengths=(1, length))
    return in_blocks(scaled(codes, spread(scales), spread(zeros)), f"int{bits}", (1, length), assumption)
