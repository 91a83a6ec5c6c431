"""Every question that a page can ask, as one value: its subject, its inputs and its settings.

Two requests are equal when they ask the same thing, which is how a page knows that its answer is out of date.
"""

from collections.abc import Iterator
from pathlib import PurePath

import msgspec

from numstab_core.analyses.defaults import MAX_KL, StabilitySettings
from numstab_core.analyses.gradcheck.gradient_settings import GradientSettings
from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.examples.catalogue import EXAMPLES
from numstab_core.files.sources import hub
from numstab_core.files.sources.file_versions import FileVersions
from numstab_core.results.vocabulary import Recipe
from numstab_core.tensors.scanning.error_map import MatrixWindow


class RequestPart(msgspec.Struct, frozen=True):
    """A request, or a part of one. A new field also needs a place in serving/schema, or it is not kept."""


class Upload(RequestPart, frozen=True):
    """Files that lie together in one of the server's temporary folders, and never change."""

    folder: str  # a token
    names: tuple[str, ...]  # their paths within it
    label: str
    is_folder: bool = False  # the user chose a whole folder, and not files


class SourceSpec(RequestPart, frozen=True):
    """Where a checkpoint, a model or saved results are, as the user gave it: a location or an upload."""

    location: str = ""  # a path, a Hugging Face id or an example's address
    upload: Upload | None = None
    npy_format: str = ""  # the format of NumPy files that do not record theirs
    as_steps: bool = False  # its files are the steps of one run, whatever their names say

    @property
    def label(self) -> str:
        if self.upload:
            return self.upload.label
        if self.location in EXAMPLES:
            return EXAMPLES[self.location].title
        if hub.looks_like_id(self.location):
            return self.location
        return PurePath(self.location).name or self.location


class InputSpec(RequestPart, frozen=True):
    """The inputs that a model is run on. Whatever is empty is built in."""

    text: str = ""
    target: str = ""
    with_built_in: bool = False  # where each line would be a prompt, the text is one, and the built-in ones follow
    data: Upload | None = None  # in place of the text
    output_kind: str | None = None
    axes: tuple[tuple[str, int], ...] = ()  # sizes for the free axes of a graph whose inputs are made up


class OpenRequest(RequestPart, frozen=True):
    """Scan a checkpoint, or read saved results."""

    subject: SourceSpec
    inputs: InputSpec = InputSpec()  # for when its model is run


class CompareRequest(RequestPart, frozen=True):
    """Compare the stored tensors of two checkpoints or dumps."""

    subject: SourceSpec  # the reference
    candidate: SourceSpec
    computed_in: str | None = None
    treat_as: str | None = None
    renames: str = ""  # OLD=NEW on each line


class DiffRequest(RequestPart, frozen=True):
    """Run two models, or one in two ways."""

    subject: SourceSpec  # the reference
    candidate: SourceSpec | None
    inputs: InputSpec = InputSpec()
    format: str | None = None
    renames: str = ""
    itself: str | None = None  # in place of a candidate, another way to run the reference
    others: tuple[SourceSpec, ...] = ()  # further candidates, which are ranked with the first
    runtime: str | None = None  # for GGUF files


class TraceRequest(RequestPart, frozen=True):
    """Run a model under each recipe and format, op by op."""

    subject: SourceSpec
    inputs: InputSpec = InputSpec()
    backward: bool = False
    device: str = "cpu"


class PlanRequest(RequestPart, frozen=True):
    """Find the cheapest fix that lets a model run in a format."""

    subject: SourceSpec
    inputs: InputSpec = InputSpec()
    format: str = "fp16"
    max_kl: float = MAX_KL
    min_sqnr_db: float | None = None


class OpenPlanRequest(RequestPart, frozen=True):
    """Read an uploaded plan."""

    subject: SourceSpec


class StabilityRequest(RequestPart, frozen=True):
    """Run the stability suite on a model."""

    subject: SourceSpec
    inputs: InputSpec
    settings: StabilitySettings


class RandomTensor(RequestPart, frozen=True):
    shape: str
    distribution: str = "normal"
    scale: float = 1.0
    seed: int = 0


class TypedTensor(RequestPart, frozen=True):
    text: str  # numbers for an input, and an expression for a gradient


class UploadedTensor(RequestPart, frozen=True):
    upload: Upload | None
    name: str = ""  # of the array, if there are several


class CheckpointTensor(RequestPart, frozen=True):
    """A tensor of a checkpoint that was opened."""

    subject: SourceSpec | None
    variant: str = ""
    name: str = ""


TensorInput = RandomTensor | TypedTensor | UploadedTensor | CheckpointTensor


class GradcheckRequest(RequestPart, frozen=True):
    """Check an expression's gradients against finite differences."""

    expression: str
    inputs: dict[str, TensorInput]
    gradients: dict[str, TypedTensor | UploadedTensor]  # autograd gives those of the other inputs
    upstream: Upload | None
    settings: GradientSettings


Request = (
    OpenRequest
    | CompareRequest
    | DiffRequest
    | TraceRequest
    | PlanRequest
    | OpenPlanRequest
    | StabilityRequest
    | GradcheckRequest
)


class ScanMoreFormats(RequestPart, frozen=True):
    """Scan an opened checkpoint in formats that it has not been scanned in."""

    formats: tuple[str, ...]


class MeasureSensitivity(RequestPart, frozen=True):
    """Run an opened checkpoint's model, to see what rounding does to its output."""

    estimated_formats: tuple[str, ...]  # each tensor's harm is estimated in these
    evaluated_formats: tuple[str, ...]  # the whole model is run and judged in these


class MeasureMix(RequestPart, frozen=True):
    """Run an opened checkpoint's model with its tensors rounded to a mix of formats."""

    mix: dict[str, str]


class ConvertMix(RequestPart, frozen=True):
    """Write an opened checkpoint in a mix of formats."""

    variant: str
    mix: dict[str, str]
    destination: Upload  # an empty one
    as_one_file: bool = False  # and not as a folder with the model's other files


class ScoreLayers(RequestPart, frozen=True):
    """Estimate the harm of quantising each of a model's layers to each format."""

    settings: QuantizeSettings


class QuantiseToBudget(RequestPart, frozen=True):
    """Write the best quantised model within a budget, and measure it."""

    settings: QuantizeSettings
    budget: Budget
    destination: Upload  # an empty one


class TraceRecipe(RequestPart, frozen=True):
    """Trace the ops of a recipe that has only its verdicts in a model's run."""

    recipe: Recipe
    formats: tuple[str, ...]


class TraceSchemes(RequestPart, frozen=True):
    """Add a trace under each of these quantised schemes to a model's run."""

    formats: tuple[str, ...]
    activations: str | None = None
    kv_cache: str | None = None
    keep: tuple[str, ...] = ()


class WriteFix(RequestPart, frozen=True):
    """Write one of a plan's fixes as an ONNX file or a diffusers folder, and run that."""

    fix_index: int  # among the plan's fixes
    destination: Upload  # an empty one


# Further work on what is open. It adds to that answer, and changes neither its request nor its address.
FollowUp = (
    ScanMoreFormats
    | MeasureSensitivity
    | MeasureMix
    | ConvertMix
    | ScoreLayers
    | QuantiseToBudget
    | TraceRecipe
    | TraceSchemes
    | WriteFix
)


class PutInModel(RequestPart, frozen=True):
    """Put lone weights beside another model's config and tokenizer. Its answer is that to opening the two together."""

    subject: SourceSpec  # the weights
    model: SourceSpec
    destination: Upload  # an empty one


Work = Request | PutInModel | FollowUp  # of a job


class WrittenSizesRequest(RequestPart, frozen=True):
    """Work out what a conversion of an opened checkpoint would hold beside its tensors. It is quick, and not kept."""

    subject: SourceSpec
    stamps: FileVersions
    variant: str
    as_one_file: bool


class ErrorMapRequest(RequestPart, frozen=True):
    """Map the rounding error in a window of one tensor of an answer. It is quick, and its result is not kept."""

    request: OpenRequest | CompareRequest
    stamps: FileVersions
    variant: str
    name: str
    step: int | None
    peak: float | None
    format: str
    window: MatrixWindow
    relative: bool


def inputs_of(request: Request) -> InputSpec:
    """The inputs of a request that runs a model. For any other, they are the built-in ones."""
    if isinstance(request, CompareRequest | OpenPlanRequest | GradcheckRequest):
        return InputSpec()
    return request.inputs


def subject_of(request: Request) -> SourceSpec | None:
    """The model or file that a request is about. A gradient check has none."""
    return None if isinstance(request, GradcheckRequest) else request.subject


def uploads_in(value: object) -> Iterator[Upload]:
    """Find the uploads that a request, or any part of one, refers to."""
    if isinstance(value, Upload):
        yield value
    elif isinstance(value, RequestPart):
        for part in msgspec.structs.astuple(value):
            yield from uploads_in(part)
    elif isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from uploads_in(part)
