"""What people mean by a way of quantising: a format for weights, and perhaps for activations and the KV cache."""

from dataclasses import dataclass

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.scaled.targets import ScaledFormat, Target, parse_target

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
    "int8:token", "int8:tensor", "int8:group32", "fp8_e4m3:token", "fp8_e4m3:tensor", "fp8_e4m3:block128",
    "nvfp4", "mxfp4:near", "mxfp8",
)  # fmt: skip
OFFERED_CACHES = ("fp8_e4m3", "fp8_e5m2", "fp8_e4m3:tensor", "int8:token", "int4:group32:asym")
ALSO_FORMATS = ("FP8", "NVFP4", "MXFP4")  # in small letters, these are formats of weights alone


@dataclass(frozen=True)
class Scheme:
    """The formats that a user asks for: of the weights, the activations and the KV cache.

    `parse_scheme` makes it, and `precision_of` in quantised_layers.py applies it to the layers of one model.
    """

    name: str  # a preset's, or else that of the weights' format
    weights: Target
    activations: Target | None = None
    kv_cache: Target | None = None

    @property
    def title(self) -> str:
        """The scheme's name, followed by the formats that the name does not imply."""
        parts = [self.name]
        implied_activations = parse_scheme(self.name).activations
        if self.activations and self.activations != implied_activations:
            parts.append(f"{activations_name(self.activations)} activations")
        if self.kv_cache:
            parts.append(f"{activations_name(self.kv_cache)} KV cache")
        return " + ".join(parts)


def parse_scheme(format: str, activations: str | None = None, kv_cache: str | None = None) -> Scheme:
    """The scheme that the user's words stand for. Raises NumstabError if one of them is unknown.

    `format` is a preset, or any format that a scan takes. `activations` overrides a preset's.
    """
    word = str(format).strip().replace("-", "_")
    preset = word.upper()
    is_preset = word in PRESETS or (preset in PRESETS and preset not in ALSO_FORMATS)
    weights_name, preset_activations = PRESETS[preset] if is_preset else (format, None)
    try:
        weights = parse_target(weights_name)
    except NumstabError as error:
        raise NumstabError(f"{error} Or name a scheme: {', '.join(PRESETS)}.") from None
    activations = activations or preset_activations
    return Scheme(
        name=preset if is_preset else weights.name,
        weights=weights,
        activations=None if activations is None else parse_activations(activations),
        kv_cache=None if kv_cache is None else parse_activations(kv_cache),
    )


def parse_activations(name: str) -> Target:
    """The format for activations that has this name. Raises NumstabError if there is none.

    A row of activations is a token. Integers need a scale, and get one for each token unless told otherwise.
    """
    word = str(name).strip().lower()
    if word.startswith("int") and ":" not in word:
        word += ":token"
    try:
        format = parse_target(word.replace(":token", ":channel"))
    except NumstabError:
        format = None
    if format is None or (isinstance(format, ScaledFormat) and format.height > 1):
        raise NumstabError(
            f"{name!r} is not a format for activations. Give fp8 or int2 to int8 with :token, :tensor or :blockN; "
            "or a plain, MX or NVFP4 format."
        )
    return format


def activations_name(format: Target) -> str:
    """A format's name where it holds activations, whose rows are tokens."""
    return format.name.replace(":channel", ":token")


def is_calibrated(format: Target | None) -> bool:
    """Whether activations in it have a scale that is fixed before the model runs."""
    return isinstance(format, ScaledFormat) and (format.span == "tensor" or format.rule.has_tensor_scale)
