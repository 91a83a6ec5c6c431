"""fp8 with one scale for the tensor, for each channel or for each block."""

from numstab_core.files.quantised.config import QuantisationConfig
from numstab_core.files.quantised.lazy_array import LazyArray, Shape
from numstab_core.files.quantised.scales import in_blocks, per_block, scale_of, scaled
from numstab_core.files.quantised.stored_weight import FP8, DecodedWeight, StoredWeight, UnknownLayoutError, positive
from numstab_core.files.tensor import Tensor

# All multiply, whatever the first is called.
_SCALES = ("weight_scale_inv", "weight_scale", "weight.scale", "scale", "scale_weight", "qscale_weight")
_GUESSED = "Some fp8 scales fit blocks of two sizes and no config says which, so a power of two was assumed."


def decode(weight: StoredWeight, config: QuantisationConfig) -> DecodedWeight:
    key = next((key for key in _SCALES if key in weight.parts), "weight_scale")
    weight.allow_only("weight", key)
    codes, scales = weight.array("weight", FP8), scale_of(weight, key)
    if len(codes.shape) == 2 and len(scales.shape) == 4 and scales.shape[1::2] == (1, 1):  # as ModelOpt has them
        scales = scales.reshaped(scales.shape[::2])
    sides = config.settings.get("weight_block_size")
    if sides and scales.size > 1:
        lengths = block_sides(codes.shape, sides)
        assumption = ""
    else:
        lengths, assumption = _lengths_from(codes.shape, scales)
    return in_blocks(scaled(codes, per_block(scales, codes.shape, lengths)), element_of(weight), lengths, assumption)


def element_of(weight: StoredWeight) -> str:
    codes = weight.parts[weight.codes]
    assert isinstance(codes, Tensor)
    return codes.format.name


def block_sides(shape: Shape, sides: object) -> Shape:
    """Turn a config's height and width of a block into a side for each axis of the weight."""
    if not isinstance(sides, list) or len(sides) != 2 or len(shape) < 2:
        raise UnknownLayoutError(f"blocks of {sides!r:.40} do not fit a weight of shape {list(shape)}")
    return (*(1 for _ in shape[2:]), *(positive(side, "a block's side") for side in sides))


def _lengths_from(shape: Shape, scales: LazyArray) -> tuple[Shape, str]:
    """Infer the sides of a block from the shape of the scales. Returns them, and what had to be assumed."""
    if scales.size == 1:
        return shape, ""
    rank = len(scales.shape)
    if rank < len(shape) and scales.shape == shape[:rank]:
        return (1,) * rank + shape[rank:], ""
    choices = list(map(_block_lengths, shape, scales.shape))
    if rank != len(shape) or not all(choices):
        raise UnknownLayoutError(
            f"scales of shape {list(scales.shape)} do not cut a weight of shape {list(shape)} into blocks"
        )
    return tuple(fitting[0] for fitting in choices), _GUESSED if max(map(len, choices)) > 1 else ""


def _block_lengths(size: int, blocks: int) -> list[int]:
    """The lengths that cut `size` into so many blocks: a power of two with a partial last block, and an even cut."""
    if blocks == 1:
        return [size]
    even = -(-size // blocks)
    power = 1 << (even - 1).bit_length()
    lengths = []
    if -(-size // power) == blocks:
        lengths.append(power)
    if size % blocks == 0 and even not in lengths:
        lengths.append(even)
    return lengths
