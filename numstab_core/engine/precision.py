"""How a model is run: which formats it holds and computes in, and where."""

from dataclasses import dataclass, field, replace

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.formats import FORMATS, FP32, MODEL_FORMATS, TF32, Format, parse_format
from numstab_core.numerics.scaled.grid import Range
from numstab_core.results.vocabulary import Recipe, Word

CODE_OPENING = '"""Written by numstab.'  # of each Python file that an exporter writes


@dataclass(frozen=True)
class SiteFormats:
    """The formats of a model or of one module, by name. None leaves that part as it comes."""

    weights: str | None = None  # its parameters and buffers, with those of all modules inside it
    inputs: str | None = None
    main_input: str | None = None  # its first input alone, such as the residual stream
    sums: str | None = None  # of a whole model's matmuls, attention and convolutions; None leaves it to the kernels
    result: str | None = None
    own_ops: str | None = None  # those in its own forward, with its vectors and buffers; not its matrices or children


@dataclass(frozen=True)
class Rescale:
    """A power of two that takes large activations into range, and leaves the model's function as it is."""

    power: int  # activations are divided by 2**power
    writers: tuple[str, ...]  # modules whose weights and biases are divided
    tied_writers: tuple[str, ...]  # modules whose results are, since their weights are shared
    readers: tuple[str, ...]  # modules whose weights are multiplied
    epsilons: tuple[str, ...]  # norms' attributes, as module.name, which are divided by the square
    settings: tuple[str, ...] = ()  # those of a Hugging Face config that all these epsilons, and no others, come from

    @property
    def survives_saving(self) -> bool:
        """Whether the fix lies wholly in the weights and the config, so that `save_pretrained` keeps it."""
        return not self.tied_writers and bool(self.settings or not self.epsilons)


class WeightLayout(Word):
    """How a weight is read as matrices with a row for each output. Blocks and groups run along those rows."""

    ROWS = "rows"  # its first axis has the outputs, and all others the inputs
    COLUMNS = "columns"  # its second axis has the outputs, as in GPT-2's Conv1D
    STACKED_ROWS = "stacked_rows"  # one matrix for each expert
    STACKED_COLUMNS = "stacked_columns"
    AS_STORED = "as_stored"  # as a scan reads it, which does not know the layer


@dataclass(frozen=True)
class Operand:
    """How one operand of a product is rounded."""

    format: str  # plain or scaled. For activations, a row is a token.
    range: Range | None = None  # fixes a scale that covers the whole tensor. Without it, the tensor's own is taken.
    scales: str = FP32.name  # the type that they are stored in, where the format leaves that open


@dataclass(frozen=True)
class LayerFormats:
    """How a quantised layer's weights and inputs are rounded on their way into its product.

    The arithmetic and the result keep the format of its module.
    """

    weights: Operand | None
    inputs: Operand | None = None
    form: str = WeightLayout.ROWS.value  # how its weight is laid out
    rounded_in: str | None = None  # where its rounded weights are kept, if they are not simply the nearest
    # In an ONNX graph:
    result: Operand | None = None  # of an integer convolution
    smoothing: tuple[float, ...] = ()  # divides each input channel. The weights in `rounded_in` are multiplied by it.


@dataclass(frozen=True)
class GraphEdits:
    """What a fix changes in an ONNX graph. All other nodes take the format, if they have a form in it."""

    wide_nodes: tuple[str, ...] = ()
    # A large number clamps the constant's values on its side of zero. A small one lifts those that are below it.
    constants: dict[str, float] = field(default_factory=dict)


class FixSubject(Word):
    """What the code of a fix is given."""

    MODULE = "module"
    DIFFUSERS = "diffusers"  # a pipeline or one of its components
    FUNCTION = "function"


@dataclass(frozen=True)
class Precision:
    """All that sets a candidate apart from its reference, as plain data.

    A recipe, a fix and a mix of weight formats are each one of these. A back end runs a model under it, a search
    changes it, an exporter writes it as code, and a plan's file stores it.
    """

    format: str  # the narrow one that is on trial: what is rounded to it is low precision, and can be blamed
    model: SiteFormats  # its `inputs` are cast by the caller
    # Modules that differ, in the model's order. They cast their own inputs, as does the model itself under "".
    # Where any but the model is listed, so does every other module that holds weights, to their format.
    modules: dict[str, SiteFormats] = field(default_factory=dict)
    # Under autocast, the back end's rules pick the inputs of each op. Under load, the model's class may keep some
    # weights wide, and a graph has the types of its file.
    recipe: str = Recipe.CAST
    rescale: Rescale | None = None
    layers: dict[str, LayerFormats] = field(default_factory=dict)  # by the name of the weight, or of a graph's node
    caches: dict[str, tuple[Operand, Operand]] = field(default_factory=dict)  # keys and values, by attention module
    scheme: str | None = None  # its name, if `layers` and `caches` are what is on trial
    graph: GraphEdits | None = None  # in place of `modules`, in a fix for ONNX
    applied_to: str = FixSubject.MODULE

    def __post_init__(self) -> None:
        Recipe.store(self, "recipe")
        FixSubject.store(self, "applied_to")

    @property
    def narrow(self) -> Format:
        """The format that is on trial."""
        return FORMATS[self.format]

    @property
    def keeps_own_types(self) -> bool:
        """Whether each weight stays in the type that the model came in."""
        return self.model.weights is None

    @property
    def needs_fp32_inputs(self) -> bool:
        """Whether it is a fix that leaves the model's own inputs in fp32."""
        return "" in self.modules and self.modules[""].inputs == FP32.name

    @property
    def name(self) -> str:
        """What its verdict is filed under."""
        return self.scheme or self.format


def expand_recipe(recipe: str, format: str) -> Precision:
    """The precision of a whole model that is cast, autocast or loaded in a 16-bit format.

    Raises NumstabError unless both are names that a model can be run under.
    """
    if recipe not in list(Recipe):
        raise NumstabError(f"{recipe!r} is not a recipe. Choose from {', '.join(Recipe)}.")
    name = parse_format(format).name
    if name == TF32.name:
        raise NumstabError(
            "TF32 is a switch, so its fix is to turn it off around the module that a trace in tf32 names."
        )
    if name not in MODEL_FORMATS:
        raise NumstabError(f"A model can compute in {' or '.join(MODEL_FORMATS)}, not {name}.")
    held_in = FP32.name if recipe == Recipe.AUTOCAST else name
    return Precision(name, SiteFormats(weights=held_in, inputs=held_in, sums=FP32.name), recipe=recipe)


def other_16_bit_format(format: str) -> str:
    """bf16 for fp16, and fp16 for bf16."""
    return next(name for name in MODEL_FORMATS if name != format)


IN_FP32 = Precision(FP32.name, SiteFormats(weights=FP32.name, inputs=FP32.name))
IN_TF32 = replace(IN_FP32, format=TF32.name)  # all is held in fp32, and products round their factors


def rounding_weights(formats: dict[str, str]) -> Precision:
    """The precision that rounds each named parameter to its format, as a scan does, and computes in fp32."""
    layers = {
        name: LayerFormats(Operand(format), form=WeightLayout.AS_STORED.value) for name, format in formats.items()
    }
    return replace(IN_FP32, layers=layers)
