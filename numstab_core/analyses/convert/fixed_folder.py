"""Writes a diffusers model with a plan's fix in its weights, and runs the written folder against the original."""

from pathlib import Path

from numstab_core.analyses.convert.conversion import Conversion
from numstab_core.analyses.convert.verdict_notes import verdict_notes
from numstab_core.analyses.plan.saved_plan import Fix, folds_into_a_folder
from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.diffusion.diffusers_model import DiffusersModel
from numstab_core.backends.torch.isolation import isolated
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.judge import judge
from numstab_core.engine.precision import IN_FP32
from numstab_core.exporters.diffusers_folder import DiffusersExporter
from numstab_core.exporters.exporter import evaluate_written
from numstab_core.files.writers.destination import draft_for
from numstab_core.files.writers.notes import note_sentences
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.results.verdicts import Thresholds
from numstab_core.rules.outputs import main_figures


def check_foldable(fix: Fix) -> None:
    """Raise NumstabError unless a folder can hold this fix. It loads nothing."""
    if not folds_into_a_folder(fix):
        raise NumstabError(
            "A folder can hold only a cast or a rescale of a diffusers model, in fp16, and this plan's first fix is "
            "neither. Use its code instead. For a graph's plan, end the destination's name in .onnx."
        )


def write_fixed_folder(model: LoadedModel, destination: Path, fix: Fix, progress: Progress) -> Conversion:
    """Write the folder, load it as its user will, and judge that on the model's batches."""
    check_foldable(fix)
    original, precision = model.executable, fix.precision
    if not (isinstance(original, DiffusersModel) and model.origin and model.origin.folder and precision):
        raise NumstabError(f"This plan is for a diffusers model, and {model.label} is not the folder or id of one.")
    exporter = DiffusersExporter(original, model.origin.folder)
    with isolated(CPU), draft_for(destination) as draft:
        stayed_behind = exporter.write(precision, draft, stage_progress(progress, 0, 0.1))
        stage = stage_progress(progress, 0.1, 0.7)
        evaluation = evaluate_written(exporter, precision, draft, original, model.task, model.batches, stage)
        stage = stage_progress(progress, 0.7, 1, "Checking the range of its values")
        judgement = judge(evaluation, Thresholds(), progress=stage).without_trace()
    return Conversion(
        destination=str(destination),
        bytes_before=original.bytes_under(IN_FP32),
        bytes_after=original.bytes_under(precision),
        formats={name: precision.format for name, _ in original.module.named_parameters()},
        overflowed=(),
        notes=(
            *verdict_notes(judgement, "The written folder", "from_pretrained loads it in fp16"),
            f"The largest has {model.task.size_text(model.task.largest_of(model.batches))}.",
            *note_sentences(stayed_behind),
        ),
        verdict=judgement.verdict.value,
        checks=judgement.checks,
        output=main_figures(judgement.output.outcome, judgement.output.thresholds),
    )
