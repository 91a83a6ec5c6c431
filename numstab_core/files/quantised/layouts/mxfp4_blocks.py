"""MXFP4 as gpt-oss stores it: NAME_blocks with 32 values in each 16 bytes, and NAME_scales."""

from numstab_core.files.quantised.config import QuantisationConfig
from numstab_core.files.quantised.scales import (
    MX_BLOCK,
    along_rows,
    fp4_values,
    in_named_format,
    per_block,
    scale_of,
    scaled,
)
from numstab_core.files.quantised.stored_weight import POWERS_OF_TWO, DecodedWeight, StoredWeight, UnknownLayoutError

# transformers packs each expert's matrix as the transpose of the one that its other checkpoints hold.
_PACKED_TRANSPOSED = ("experts.gate_up_proj_blocks", "experts.down_proj_blocks")


def decode(weight: StoredWeight, _config: QuantisationConfig) -> DecodedWeight:
    key = "weight_scales" if "weight_scales" in weight.parts else "weight.scales"
    weight.allow_only("blocks", key)
    scales = scale_of(weight, key, POWERS_OF_TWO)
    if not scales.shape:
        raise UnknownLayoutError("it has one scale, not one for each block")
    blocks = weight.array("blocks", ["uint8"], (*scales.shape, MX_BLOCK // 2))
    codes = fp4_values(blocks.reshaped((*scales.shape[:-1], scales.shape[-1] * MX_BLOCK // 2)))
    values = scaled(codes, per_block(scales, codes.shape, along_rows(codes.shape, MX_BLOCK)))
    is_transposed = len(values.shape) == 3 and weight.parts["blocks"].name.endswith(_PACKED_TRANSPOSED)
    return in_named_format(values.transposed() if is_transposed else values, "mxfp4")
