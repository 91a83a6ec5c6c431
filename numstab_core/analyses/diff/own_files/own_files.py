"""Sets a candidate up to run as its user would run it: with its own tokenizer, processor, pooling and settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from numstab_core.analyses.diff.other_inputs import with_other_inputs
from numstab_core.analyses.diff.output_matching import align_outputs, align_vocabularies
from numstab_core.analyses.diff.own_files.comparison import FileComparison
from numstab_core.analyses.diff.own_files.diffusers_settings import differing_settings
from numstab_core.analyses.diff.own_files.outputs import ReadingOutputs, ReadOutput, own_label_order, own_pooling
from numstab_core.analyses.diff.own_files.settings import compare_generation, compare_settings
from numstab_core.backends.backend import BackendModel
from numstab_core.backends.torch.diffusion.diffusers_model import DiffusersModel
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.phrases import listed
from numstab_core.engine.evaluate import Align
from numstab_core.engine.executable import Executable
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.sources.candidate_models import CandidateModel
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.tasks.generation import GenerationTask

_GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True)
class OwnFiles:
    """What a candidate's own files change. `pair_up` makes one, and the default changes nothing."""

    comparison: FileComparison = field(default_factory=FileComparison)
    batches: Sequence[Batch] = ()  # the reference's
    own_batches: Sequence[Batch] = ()  # the same examples, as the candidate's files make them
    read: ReadOutput | None = None
    align: Align | None = align_outputs  # None where `read` has made the very output that is scored

    def applied(self, model: BackendModel, under: Callable[[BackendModel], Executable]) -> Executable:
        """The candidate, which takes the reference's batches and runs its own. `under` puts it in its formats."""
        if self.own_batches is not self.batches:
            model = with_other_inputs(model, self.batches, self.own_batches)
        if self.read is None:
            return under(model)
        own = {id(batch): own for batch, own in zip(self.batches, self.own_batches, strict=True)}
        return ReadingOutputs(under(model), self.read, lambda batch: own[id(batch)])

    @property
    def notes(self) -> list[str]:
        """Sentences for the evidence, on the parts that only one side has."""
        notes = []
        if self.comparison.borrowed:
            notes.append(f"For lack of its own, the candidate used the reference's {listed(self.comparison.borrowed)}.")
        if self.comparison.unused:
            parts = listed(self.comparison.unused)
            notes.append(f"The candidate's {parts} went unused, since the reference has none to compare.")
        return notes


def own_files_of(candidate: CandidateModel, reference: LoadedModel) -> OwnFiles:
    """Compare the files and settings of the two sides, and make the candidate's own batches."""
    if candidate.gguf:  # its weights are measured on the reference's tokens
        align = partial(align_vocabularies, size=candidate.gguf.vocabulary_size)
        return OwnFiles(FileComparison(list(candidate.gguf.differences)), align=align)
    if isinstance(candidate.executable, DiffusersModel):
        return OwnFiles(FileComparison(list(differing_settings(reference.module, candidate.executable.module))))
    comparison = FileComparison()
    own = candidate.processors
    is_from_files = isinstance(candidate.executable, TorchModel) and candidate.executable.stored_in is not None
    if is_from_files and own.folder is None:
        comparison.borrowed.append("config")
    batches: Sequence[Batch] = reference.batches
    if own.folder or reference.task.processors.folder:
        from numstab_core.analyses.diff.own_files.inputs import own_batches  # transformers is slow to import

        batches = own_batches(reference, own, comparison)
    compare_settings(reference, own, comparison)
    if isinstance(reference.task, GenerationTask):
        _compare_generation(reference, candidate, comparison)
    pool = own_pooling(reference, own, comparison)
    reorder = own_label_order(reference, own, comparison)
    return OwnFiles(comparison, reference.batches, batches, read=pool or reorder, align=None if pool else align_outputs)


def _compare_generation(reference: LoadedModel, candidate: CandidateModel, comparison: FileComparison) -> None:
    """Compare the two sides' generation settings. A candidate that has none is held to its config's."""
    processors, own = reference.task.processors, candidate.processors
    expected = _generation_settings(reference.executable, processors)
    given = _generation_settings(candidate.executable, own)
    if given is not None:
        compare_generation(processors.config if expected is None else expected, given, comparison)
        return
    if own.config is not None:
        compare_generation(processors.config, own.config, comparison)
    if expected is not None:
        comparison.borrowed.append("generation settings")


def _generation_settings(model: BackendModel, processors: Processors) -> Any:
    """Those of a module that was given in memory, or else those in the model's files. None if it has none."""
    if isinstance(model, TorchModel) and model.stored_in is None:
        return getattr(model.module, "generation_config", None)
    return processors.settings(_GENERATION_FILE)
