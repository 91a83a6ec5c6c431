"""A part of a model's output that is judged by itself, so that a mean over the rest cannot hide its ruin."""

from dataclasses import dataclass

from numstab_core.results.vocabulary import Word

Region = tuple[int | slice, ...]  # an index into a tensor


class SliceMeasure(Word):
    """What a slice's error is."""

    NOISE = "noise"  # the mean squared error, over the variance that it is held against
    KL = "kl"  # the mean over its rows of logits
    CHANGED = "changed"  # the share of its integers that changed


@dataclass(frozen=True)
class OutputSlice:
    """An example, a run of positions, a row, a column or a value of one output, with its error.

    engine/slices finds the worst ones, and rules/slices.py judges them.
    """

    name: str  # such as "column scores[:, 3]"
    measure: SliceMeasure
    error: float
    size: int  # how many values or rows of logits the error is a mean of
    # Where it is, so that a trace can look there.
    output: str
    item: int  # of the tensors that share the output's name, as a list's do
    region: Region  # of that tensor as a table with a row for each example, or of its rows of logits
    variance: float = 1.0  # that a squared error is held against
    batch: int = 0  # by its index. For a slice that runs through all the batches, it is the worst one.
    is_example: bool = False  # it is all that one example gives, or all that all of them give
    is_strict: bool = False  # it gets no allowance for its size, however small that is
    is_pooled: bool = False  # it does run through several batches
    slack: float = 1.0  # a factor on its risky limit, for a kind of output that can take more error
    remark: str = ""  # a phrase that follows its figure


def tensor_name(output: str, item: int | None) -> str:
    """What a sentence calls one of a model's tensors. `item` is its index, if it is one of a list."""
    name = output
    if not output or output[0].isdigit():
        name = f"output.{output}".rstrip(".")
    return name if item is None else f"{name}[{item}]"


def index_text(region: Region) -> str:
    """The region as Python would index it, as in "[:, 3]"."""

    def part_text(part: int | slice) -> str:
        if isinstance(part, int):
            return str(part)
        return ":" if part.stop is None else f"{part.start}:{part.stop}"

    return f"[{', '.join(map(part_text, region))}]" if region else ""
