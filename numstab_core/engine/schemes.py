"""What people mean by a way of quantising: a format for weights, and perhaps for activations and the KV cache."""

from dataclasses import dataclass

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.scaled.targets import Scaled, Target, parse_target

# As compressed-tensors defines them: the weights, and the activations.
PRESETS: dict[str, tuple[str, str | None]] = {
    "W8A16": ("int8:group128", None),
    "W4A16": ("int4:group128", None),
    "W4A16_ASYM": ("int4:group128:asym", None),
    "W8A8": ("int8:channel", "int8:token"),
    "FP8": ("fp8_e4m3:tensor", "fp8_e4m3:tensor"),
    "FP8_DYNAMIC": ("fp8_e4m3:channel", "fp8_e4m3:token"),
    "FP8_BLOCK": ("fp8_e4m3:block128x128", "fp8_e4m3:block128"),
    "NVFP4": ("nvfp4", "nvfp4"),
    "NVFP4A16": ("nvfp4", None),
    "MXFP4": ("mxfp4:near", "mxfp4:near"),
    "MXFP4A16": ("mxfp4:near", None),
}
USUAL_SCHEMES = ("W8A16", "FP8_DYNAMIC", "W8A8", "W4A16", "NVFP4", "MXFP4")
OFFERED_ACTIVATIONS = (
    *("int8:token", "int8:tensor", "int8:group32", "fp8_e4m3:token", "fp8_e4m3:tensor", "fp8_e4m3:block128"),
    *("nvfp4", "mxfp4:near", "mxfp8"),
)
OFFERED_CACHES = ("fp8_e4m3", "fp8_e5m2", "fp8_e4m3:tensor", "int8:token", "int4:group32:asym")
ALSO_FORMATS = ("FP8", "NVFP4", "MXFP4")  # in small letters, these are formats of weights alone


@dataclass(frozen=True)
class Scheme:
    """`precision_of` in layers.py makes a Precision of it, for the layers of one model."""

    name: str  # a preset's, or else that of the weights' format
    weights: Target
    activations: Target | None = None
    kv_cache: Target | None = None

    @property
    def title(self) -> str:
        """Its name, with what that does not say."""
        usual = parse_scheme(self.name).activations
        inputs = (
            [f"{activations_name(self.activations)} activations"]
            if self.activations and self.activations != usual
            else []
        )
        cache = [f"{activations_name(self.kv_cache)} KV cache"] if self.kv_cache else []
        return " + ".join([self.name, *inputs, *cache])


def parse_scheme(format: str, activations: str | None = None, kv_cache: str | None = None) -> Scheme:
    """`format` is a preset, or any format that a scan takes."""
    word = str(format).strip().replace("-", "_")
    is_preset = word in PRESETS or (word.upper() in PRESETS and word.upper() not in ALSO_FORMATS)
    weights, usual = PRESETS[word.upper()] if is_preset else (format, None)
    try:
        target = parse_target(weights)
    except NumstabError as error:
        raise NumstabError(f"{error} Or name a scheme: {', '.join(PRESETS)}.") from None
    inputs, cache = (None if name is None else parse_activations(name) for name in (activations or usual, kv_cache))
    return Scheme(word.upper() if is_preset else target.name, target, inputs, cache)


def parse_activations(name: str) -> Target:
    """A row of activations is a token. Integers need a scale, and get one for each token unless told otherwise."""
    word = str(name).strip().lower()
    word += ":token" * (word.startswith("int") and ":" not in word)
    try:
        found = parse_target(word.replace(":token", ":channel"))
    except NumstabError:
        found = None
    if found is None or (isinstance(found, Scaled) and found.height > 1):
        raise NumstabError(
            f"{name!r} is not a format for activations. Give fp8 or int2 to int8 with :token, :tensor or :blockN; "
            "or a plain, MX or NVFP4 format."
        )
    return found


def activations_name(format: Target) -> str:
    return format.name.replace(":channel", ":token")


def is_calibrated(format: Target | None) -> bool:
    """Whether activations in it have a scale that is fixed before the model runs."""
    return isinstance(format, Scaled) and (format.span == "tensor" or format.rule.has_tensor_scale)
