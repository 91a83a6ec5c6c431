"""GPTQ: qweight packs the inputs into int32 down each column, and qzeros the outputs along each row."""

from functools import partial

import numpy as np

from numstab_core.files.quantised.config import ConfigSection, QuantisationConfig, sections
from numstab_core.files.quantised.lazy_array import as_floats, looked_up, unpacked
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
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0, "auto_round:auto_gptq": 1, "auto_round:gptqmodel": 0, "auto_round": 0}
_SCHEME_KEYS = ("bits", "group_size", "desc_act")


def decode(weight: StoredWeight, config: QuantisationConfig) -> DecodedWeight:
    weight.allow_only("qweight", "qzeros", "scales", "g_idx")
    keys = ["packing_format"] if config.method == "auto-round" else ["checkpoint_format", "format"]
    named = next((config.settings[key] for key in keys if config.settings.get(key)), config.method)
    packing = "marlin" if config.settings.get("is_marlin_format") else str(named).lower()
    if packing not in _ZERO_OFFSETS:
        raise UnknownLayoutError(f"numstab does not read GPTQ packed as {packing:.40}")
    return by_the_scheme_that_fits(schemes_in(config), partial(_decode, weight, _ZERO_OFFSETS[packing]))


def schemes_in(config: QuantisationConfig) -> list[ConfigSection]:
    """The settings for the model, and each different one for some of its layers."""
    overrides = [{}, *sections(config.settings, "dynamic"), *sections(config.settings, "extra_config")]
    schemes = [{key: override.get(key, config.settings.get(key)) for key in _SCHEME_KEYS} for override in overrides]
    return list({repr(scheme): scheme for scheme in schemes}.values())


def group_length(scheme: ConfigSection, inputs: int) -> int:
    return inputs if scheme["group_size"] == -1 else min(positive(scheme["group_size"], "group_size"), inputs)


def _decode(weight: StoredWeight, zero_offset: int, scheme: ConfigSection) -> DecodedWeight:
    bits = positive(scheme["bits"], "bits", most=8)
    words = weight.array("qweight", ["int32"], rank=2)
    inputs, outputs = words.shape[0] * 32 // bits, words.shape[1]
    length = group_length(scheme, inputs)
    groups = -(-inputs // length)
    scales = as_floats(weight.array("scales", WIDE_FLOATS, (groups, outputs))).transposed()
    fields = unpacked(weight.array("qzeros", ["int32"], (groups, -(-outputs * bits // 32))), 32, bits, outputs)
    zeros = looked_up(fields, np.roll(np.arange(1 << bits, dtype=np.float32), -zero_offset)).transposed()
    codes = unpacked(words.transposed(), 32, bits, inputs)
    if "g_idx" in weight.parts or scheme["desc_act"]:
        spread = partial(per_group, groups=weight.array("g_idx", ["int32", "int64"], (inputs,)))
    else:
        spread = partial(per_block, shape=codes.shape, lengths=(1, length))
    return in_blocks(scaled(codes, spread(scales), spread(zeros)), f"int{bits}", (1, length))
