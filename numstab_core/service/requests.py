"""Every question that a page can ask, as one value: its subject, its inputs and its settings.

Two requests are equal when they ask the same thing, which is how a page knows that its answer is out of date.
"""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import msgspec

from numstab_core.analyses.defaults import MAX_KL, StabilitySettings
from numstab_core.analyses.gradcheck.gradient_settings import GradientSettings
from numstab_core.analyses.quantize.quantize_options import Budget, Settings
from numstab_core.examples.catalogue import EXAMPLES
from numstab_core.files.sources import hub
from numstab_core.files.sources.file_versions import Stamps
from numstab_core.tensors.scanning.error_map import Window


class Value(msgspec.Struct, frozen=True):
    """A request, or a part of one. A new field also needs a place in serving/schema, or it is not kept."""


class Upload(Value, frozen=True):
    """Files that lie together in one of the server's temporary folders, and never change."""

    folder: str  # a token
    names: tuple[str, ...]  # their paths within it
    label: str
    is_folder: bool = False  # the user chose a whole folder, and not files


class Given(Value, frozen=True):
    """A checkpoint, a model or saved results, as the user gave it."""

    place: str = ""  # a path, a Hugging Face id or an example's address
    upload: Upload | None = None
    untyped: str = ""  # the format of NumPy files that do not record theirs
    as_steps: bool = False  # its files are the steps of one run, whatever their names say

    @property
    def label(self) -> str:
        if self.upload:
            return self.upload.label
        if self.place in EXAMPLES:
            return EXAMPLES[self.place].title
        return self.place if hub.looks_like_id(self.place) else PurePath(self.place).name or self.place


class Inputs(Value, frozen=True):
    """What a model is run on. Whatever is empty is built in."""

    text: str = ""
    target: str = ""
    with_built_in: bool = False  # where each line would be a prompt, the text is one, and the built-in ones follow
    data: Upload | None = None  # in place of the text
    output_kind: str | None = None
    axes: tuple[tuple[str, int], ...] = ()  # sizes for the free axes of a graph whose inputs are made up


class Open(Value, frozen=True):
    """Scan a checkpoint, or read saved results."""

    subject: Given
    inputs: Inputs = Inputs()  # for when its model is run


class Compare(Value, frozen=True):
    subject: Given  # the reference
    candidate: Given
    computed_in: str | None = None
    treat_as: str | None = None
    renames: str = ""  # OLD=NEW on each line


class Diff(Value, frozen=True):
    """Run two models, or one in two ways."""

    subject: Given  # the reference
    candidate: Given | None
    inputs: Inputs = Inputs()
    format: str | None = None
    renames: str = ""
    itself: str | None = None


class Trace(Value, frozen=True):
    subject: Given
    inputs: Inputs = Inputs()
    backward: bool = False
    device: str = "cpu"


class FindFix(Value, frozen=True):
    subject: Given
    inputs: Inputs = Inputs()
    format: str = "fp16"
    max_kl: float = MAX_KL
    min_sqnr_db: float | None = None


class OpenPlan(Value, frozen=True):
    subject: Given


class CheckStability(Value, frozen=True):
    subject: Given
    inputs: Inputs
    settings: StabilitySettings


class Random(Value, frozen=True):
    shape: str
    distribution: str = "normal"
    scale: float = 1.0
    seed: int = 0


class Typed(Value, frozen=True):
    text: str  # numbers for an input, and an expression for a gradient


class Uploaded(Value, frozen=True):
    upload: Upload | None
    name: str = ""  # of the array, if there are several


class OfSource(Value, frozen=True):
    """A tensor of a checkpoint that was opened."""

    subject: Given | None
    variant: str = ""
    name: str = ""


TensorInput = Random | Typed | Uploaded | OfSource


class CheckGradient(Value, frozen=True):
    expression: str
    inputs: dict[str, TensorInput]
    gradients: dict[str, Typed | Uploaded]  # autograd gives those of the other inputs
    upstream: Upload | None
    settings: GradientSettings


Request = Open | Compare | Diff | Trace | FindFix | OpenPlan | CheckStability | CheckGradient


class MoreFormats(Value, frozen=True):
    formats: tuple[str, ...]


class Weigh(Value, frozen=True):
    """Run an opened checkpoint's model, for each tensor's harm in some formats and the output's verdict in others."""

    estimated: tuple[str, ...]
    tried: tuple[str, ...]


class MeasureMix(Value, frozen=True):
    mix: dict[str, str]


class ConvertMix(Value, frozen=True):
    variant: str
    mix: dict[str, str]
    destination: Upload  # an empty one


class ScoreLayers(Value, frozen=True):
    settings: Settings


class Quantise(Value, frozen=True):
    settings: Settings
    budget: Budget
    destination: Upload  # an empty one


class TraceSchemes(Value, frozen=True):
    """Adds to a model's run."""

    formats: tuple[str, ...]
    activations: str | None = None
    kv_cache: str | None = None
    keep: tuple[str, ...] = ()


class WriteFix(Value, frozen=True):
    """Adds to a graph's plan."""

    fix: int  # its place
    destination: Upload  # an empty one


# Further work on what is open. It adds to that answer, and changes neither its request nor its address.
FollowUp = MoreFormats | Weigh | MeasureMix | ConvertMix | ScoreLayers | Quantise | TraceSchemes | WriteFix


class MapErrors(Value, frozen=True):
    """A window on one tensor of an answer. It is quick, and what it finds is not kept."""

    request: Open | Compare
    stamps: Stamps
    variant: str
    name: str
    step: int | None
    peak: float | None
    format: str
    window: Window
    relative: bool


def uploads_in(value: Any) -> Iterator[Upload]:
    """Those that a request, or any part of one, refers to."""
    if isinstance(value, Upload):
        yield value
    elif isinstance(value, Value | dict):
        for part in value.values() if isinstance(value, dict) else msgspec.structs.astuple(value):
            yield from uploads_in(part)
