"""Runs several candidates against one run of their reference, for a Ranking."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec.structs import replace as with_fields

from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.allocator import give_back_memory
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.evaluate import measure
from numstab_core.files.llama_cpp.split_files import with_other_parts
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.details import CompareDetails, Floor, OutputScore
from numstab_core.results.ranking import Ranking
from numstab_core.results.run import Run

DiffOne = Callable[[ModelSource, Progress], Run]


def rank(
    model: LoadedModel,
    candidates: Sequence[ModelSource],
    diff_one: DiffOne,
    run_options: RunOptions,
    progress: Progress,
) -> Ranking:
    """Open and judge one candidate at a time. One that cannot be run is named, unless none can be."""
    candidates = _once_each(candidates)
    steps = len(candidates) + 1
    model.executable.keep_outputs()
    progress(0, f"Running {model.label} in fp32 and in 16 bits")
    floor = _floor(model.prepared(run_options))
    runs, failures = {}, {}
    for number, (name, source) in enumerate(zip(_names(candidates), candidates, strict=True), 1):
        stage = stage_progress(progress, number / steps, (number + 1) / steps, f"{number} of {steps - 1}, {name}")
        try:
            run = diff_one(replace(source, label=name), stage)
            runs[name] = replace(run, details=with_fields(CompareDetails.of(run), floor=floor).as_dict())
        except NumstabError as error:
            failures[name] = str(error)
        give_back_memory()
    if not runs:
        raise NumstabError(f"No candidate could be run. {next(iter(failures.values()))}")
    order = Ranking(runs).candidates
    return Ranking({candidate.name: runs[candidate.name] for candidate in order}, failures)


def _once_each(candidates: Sequence[ModelSource]) -> list[ModelSource]:
    """Without the later parts of split GGUF files, which a pattern such as *.gguf names too."""
    by_files: dict[object, ModelSource] = {}
    for number, source in enumerate(candidates):
        parts = with_other_parts([place for place in source.places if isinstance(place, Path)])
        by_files.setdefault(tuple(parts) if len(parts) > 1 else number, source)
    return list(by_files.values())


def _floor(model: LoadedModel) -> Floor | None:
    """The reference in the 16-bit format that it is stored in, or else in bf16. A graph has no form in that."""
    reference = model.executable
    if not isinstance(reference, TorchModel):
        return None
    stored_in = reference.stored_in.name if reference.stored_in else ""
    format = stored_in if stored_in in MODEL_FORMATS else "bf16"
    narrow = reference.under(reference.usual_precision(format))
    with isolated(reference.device):
        return Floor(format, OutputScore.of(measure(reference, narrow, model.task, model.batches)))


def _names(candidates: Sequence[ModelSource]) -> list[str]:
    """Each one's label, or only its file's name. Those that would be alike get their place in the list too."""
    labels = [
        source.place_label if source.places else source.label or source.script or "model" for source in candidates
    ]
    names = [label.rpartition("/")[2] if label.lower().endswith((".gguf", ".onnx")) else label for label in labels]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
