"""Sets up the two sides of a diff: the reference at full precision, and the candidate as it is to run."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import nn

from numstab_core.analyses.diff.decoded_tokens import judged_by_decoded_tokens
from numstab_core.analyses.diff.diff_options import SELF_COMPARISONS
from numstab_core.analyses.diff.own_files.own_files import OwnFiles, own_files_of
from numstab_core.analyses.diff.ruined_rows import ruined_rows
from numstab_core.backends.backend import BackendModel
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.pairing.cached_decoding import run_cached
from numstab_core.backends.torch.pairing.execution_modes import ExecutionMode, run_batched, run_plainly
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.weights.own_types import typed_copy
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import silent
from numstab_core.engine.executable import Executable
from numstab_core.engine.precision import IN_FP32, Precision
from numstab_core.models.sources.candidate_models import CandidateModel
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.sources.text_only import GGUF_HAS_NO_VISION, text_only
from numstab_core.numerics.formats import FP32, Format

_MODES: dict[str, ExecutionMode] = {"attention": run_plainly, "batched": run_batched, "cached": run_cached}


@dataclass(frozen=True)
class ModelPair:
    """The two models of a diff."""

    title: str
    model: LoadedModel  # the reference, with the batches and the task by which both sides are scored
    candidate: CandidateModel
    precision: Precision  # the candidate's
    mode: ExecutionMode = run_plainly  # how the candidate is called
    own_files: OwnFiles = field(default_factory=OwnFiles)

    @property
    def reference(self) -> BackendModel:
        return self.model.executable

    @property
    def format(self) -> str:
        """What the verdict is filed under."""
        return self.candidate.quantised_in[0] if self.candidate.quantised_in else self.precision.format

    def prepared(self, options: RunOptions) -> Self:
        """Both models on the device that the options name."""
        executable = self.candidate.executable.prepared(options, self.model.batches, silent)
        candidate = replace(self.candidate, executable=executable)
        return replace(self, model=self.model.prepared(options), candidate=candidate)

    def running_candidate(self) -> Executable:
        """The candidate as it is judged: in its formats, and with its own tokenizer, processor and pooling."""
        return self.own_files.applied(self.candidate.executable, self._in_its_formats)

    def _in_its_formats(self, model: BackendModel) -> Executable:
        if self.mode is run_plainly or not isinstance(model, TorchModel):
            return model.under(self.precision)
        return model.under(self.precision, lambda module, batch: self.mode(module, batch, lambda window: None))


def pair_up(
    reference: LoadedModel, candidate: CandidateModel | None, itself: str | None, format: Format | None
) -> ModelPair:
    """Without a candidate, the reference is paired with itself, in `format` or in the way that `itself` names."""
    if itself and reference.executable.is_graph:
        raise NumstabError("An ONNX graph cannot be run against itself in another way. Give a candidate, or a format.")
    if candidate and candidate.gguf:
        reference = text_only(reference, GGUF_HAS_NO_VISION)
    if itself in ("batched", "cached"):
        reference = text_only(reference, "Padding and the cache are tested on text alone")
    if itself == "cached":
        reference = judged_by_decoded_tokens(reference)
    own_files = OwnFiles()
    if candidate is None:
        title = f"{reference.label} {SELF_COMPARISONS[itself]}" if itself else reference.label
        candidate = CandidateModel(reference.executable, title)
    else:
        title = f"{candidate.label} against {reference.label}"
        own_files = own_files_of(candidate, reference)
        own_files.comparison.differences += ruined_rows(reference, candidate)
        format = format or _converted_to(candidate.executable, reference.executable)
    for model in (reference.executable, candidate.executable):
        _check_is_not_packed(model)
    if itself == "attention":
        eager, sdpa = (_with_attention_kernel(reference.torch_model, kernel) for kernel in ("eager", "sdpa"))
        reference = replace(reference, executable=eager)
        candidate = replace(candidate, executable=sdpa)
    precision = replace(_precision_of(candidate.executable, format), layers=candidate.activations)
    return ModelPair(title, reference, candidate, precision, _MODES[itself] if itself else run_plainly, own_files)


def _converted_to(candidate: BackendModel, reference: BackendModel) -> Format | None:
    """The format of the candidate's files, unless the reference's have it too. Its user will load it in that."""
    stored_in, reference_stored_in = (
        model.stored_in if isinstance(model, TorchModel) else None for model in (candidate, reference)
    )
    return None if stored_in in (FP32, reference_stored_in) else stored_in


def _precision_of(model: BackendModel, format: Format | None) -> Precision:
    """The model's own types, or else `format` by its usual recipe."""
    if format is None:
        return model.own_precision()
    if format is FP32:
        return IN_FP32
    return model.usual_precision(format.name)


def _check_is_not_packed(model: BackendModel) -> None:
    for name, module in model.module.named_modules() if isinstance(model, TorchModel) else ():
        if name and _holds_packed_weights(module):
            raise NumstabError(f"{name} holds its weights quantised in memory. Save the model, and give its folder.")


def _holds_packed_weights(module: nn.Module) -> bool:
    if type(module).__module__.startswith(("bitsandbytes.", "torch.ao.nn.quantized")):
        return True
    return any(weight.itemsize == 1 and weight.dim() > 1 for weight in module.parameters(recurse=False))


def _with_attention_kernel(model: TorchModel, kernel: str) -> TorchModel:
    if not is_pretrained(model.module):
        raise NumstabError("Only a Hugging Face model has attention kernels to choose from.")
    copy: Any = typed_copy(model.module)
    try:
        copy.set_attn_implementation(kernel)
    except ValueError as error:
        raise NumstabError(
            f"{model.label} cannot be run with {kernel} attention, so it has only one kernel."
        ) from error
    if copy.config._attn_implementation != kernel:
        raise NumstabError(f"{model.label} cannot change its attention kernel to {kernel}.")
    return TorchModel(copy, model.label, stored_in=model.stored_in)
