"""How a model is run: which formats it holds and computes in, and where."""

from dataclasses import dataclass, field

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.formats import FORMATS, FP32, MODEL_FORMATS, Format, parse_format
from numstab_core.results.vocabulary import Recipe


@dataclass(frozen=True)
class SiteFormats:
    """The formats of a model or of one module, by name. None leaves that part as it comes."""

    weights: str | None = None  # its parameters and buffers, with those of all modules inside it
    inputs: str | None = None
    main_input: str | None = None  # its first input alone, such as the residual stream
    sums: str | None = None  # of a whole model's matmuls, attention and convolutions; None leaves it to the kernels
    result: str | None = None


@dataclass(frozen=True)
class Rescale:
    """A power of two that takes large activations into range, and leaves the model's function as it is."""

    power: int  # activations are divided by 2**power
    writers: tuple[str, ...]  # modules whose weights and biases are divided
    tied_writers: tuple[str, ...]  # modules whose results are, since their weights are shared
    readers: tuple[str, ...]  # modules whose weights are multiplied
    epsilons: tuple[str, ...]  # norms' attributes, as module.name, which are divided twice over


@dataclass(frozen=True)
class Precision:
    """All that sets a candidate apart from its reference, as plain data.

    A recipe, a fix and a mix of weight formats are each one of these. A `Runner` runs a model under it, a search
    changes it, an exporter writes it as code, and a plan's file stores it.
    """

    format: str  # the narrow one that is on trial: what is rounded to it is low precision, and can be blamed
    model: SiteFormats  # its `inputs` are cast by the caller
    # Modules that differ, in the model's order. They cast their own inputs, as does the model itself under "".
    # Where any but the model is listed, so does every other module that holds weights, to their format.
    modules: dict[str, SiteFormats] = field(default_factory=dict)
    # Under autocast, the back end's rules pick the inputs of each op. Under load, the model's class may keep some
    # weights wide.
    recipe: str = Recipe.CAST
    rescale: Rescale | None = None
    # Parameters that are rounded to another format, plain or scaled, before they are held as `weights` says.
    rounded_weights: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        Recipe.store(self, "recipe")

    @property
    def narrow(self) -> Format:
        return FORMATS[self.format]


def expand_recipe(recipe: str, format: str) -> Precision:
    """Raises NumstabError unless both are names that a model can be run under."""
    if recipe not in list(Recipe):
        raise NumstabError(f"{recipe!r} is not a recipe. Choose from {', '.join(Recipe)}.")
    if (name := parse_format(format).name) not in MODEL_FORMATS:
        raise NumstabError(f"A model can be run in {' or '.join(MODEL_FORMATS)}, not {name}. A scan covers the rest.")
    held_in = FP32.name if recipe == Recipe.AUTOCAST else name
    return Precision(name, SiteFormats(held_in, held_in, sums=FP32.name), recipe=recipe)


def rounding_weights(formats: dict[str, str]) -> Precision:
    """These parameters in these formats, and all arithmetic in fp32."""
    return Precision(FP32.name, SiteFormats(FP32.name, FP32.name), rounded_weights=formats)
