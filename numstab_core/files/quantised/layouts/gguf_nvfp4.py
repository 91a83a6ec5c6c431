"""GGUF's NVFP4, whose outer scale is a tensor of its own: one number, or one for each expert."""

from numstab_core.files.quantised.config import QuantisationConfig
from numstab_core.files.quantised.scales import per_block, scale_of, scaled
from numstab_core.files.quantised.stored_weight import WIDE_FLOATS, DecodedWeight, StoredWeight
from numstab_core.numerics.scaled.targets import parse_scaled


def decode(weight: StoredWeight, _config: QuantisationConfig) -> DecodedWeight:
    weight.allow_only("weight", "scale")
    values = weight.array("weight", ["float32"])
    scales = scale_of(weight, "scale", WIDE_FLOATS)
    lengths = (1, *values.shape[1:]) if len(values.shape) == 3 and scales.size > 1 else values.shape
    return DecodedWeight(scaled(values, per_block(scales, values.shape, lengths)), "NVFP4", parse_scaled("nvfp4"))
