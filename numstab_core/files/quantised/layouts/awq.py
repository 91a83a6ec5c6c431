"""AWQ's GEMM form: qweight and qzeros pack eight outputs into each int32, in an interleaved order."""

from functools import partial

from numstab_core.files.quantised.config import ConfigSection, QuantisationConfig
from numstab_core.files.quantised.layouts.gptq import group_length, schemes_in
from numstab_core.files.quantised.lazy_array import as_floats, unpacked
from numstab_core.files.quantised.scales import in_blocks, per_block, scaled
from numstab_core.files.quantised.stored_weight import (
    WIDE_FLOATS,
    DecodedWeight,
    StoredWeight,
    UnknownLayoutError,
    by_the_scheme_that_fits,
)

AUTO_ROUND_PACKING = "auto_round:auto_awq"
_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


def decode(weight: StoredWeight, config: QuantisationConfig) -> DecodedWeight:
    weight.allow_only("qweight", "qzeros", "scales")
    if config.method == "awq":
        for key in ("version", "format", "checkpoint_format"):
            packing = str(config.settings.get(key) or "gemm").lower()
            if packing != "gemm":
                raise UnknownLayoutError(f"numstab does not read AWQ packed as {packing:.40}")
    return by_the_scheme_that_fits(schemes_in(config), partial(_decode, weight))


def _decode(weight: StoredWeight, scheme: ConfigSection) -> DecodedWeight:
    if scheme["bits"] != 4:
        raise UnknownLayoutError("numstab reads AWQ only in 4 bits")
    words = weight.array("qweight", ["int32"], rank=2)
    inputs, outputs = words.shape[0], 8 * words.shape[1]
    length = group_length(scheme, inputs)
    groups = -(-inputs // length)
    scales = as_floats(weight.array("scales", WIDE_FLOATS, (groups, outputs))).transposed()
    codes, zeros = (
        unpacked(packed, 32, 4, outputs, _NIBBLE_OF_OUTPUT).transposed()
        for packed in (words, weight.array("qzeros", ["int32"], (groups, words.shape[1])))
    )
    spread = partial(per_block, shape=codes.shape, lengths=(1, length))
    return in_blocks(scaled(codes, spread(scales), spread(zeros)), "int4", (1, length))
