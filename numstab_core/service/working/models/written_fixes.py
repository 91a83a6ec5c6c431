"""Writes a plan's fix as a model to download: an ONNX file, or a diffusers folder."""

from dataclasses import replace
from pathlib import Path

from numstab_core.analyses.convert.fixed_folder import write_fixed_folder
from numstab_core.analyses.plan.saved_plan import is_for_a_graph
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer, WrittenFix
from numstab_core.service.requests import WriteFix
from numstab_core.service.working.checkpoints import pack_for_download
from numstab_core.service.working.models.opening_models import reopen_model


def write_fix(answer: Answer, step: WriteFix, access: Access, progress: Progress) -> Answer:
    """Add the written model to the answer, with the verdict from running it."""
    assert answer.plan
    fix = answer.plan.fixes[step.fix_index]
    batching = InputOptions(apart=is_for_a_graph(fix))
    opening, writing = stage_progress(progress, 0, 0.2), stage_progress(progress, 0.2, 1)
    model = reopen_model(answer, batching, RunOptions(), access, opening)
    folder = access.uploads / step.destination.folder / f"{Path(model.label).stem}_{fix.format}"
    if is_for_a_graph(fix):
        from numstab_core.analyses.convert.onnx_graph import convert_graph  # it needs the onnx extra

        conversion = convert_graph(model, folder / f"{folder.name}.onnx", fix, "refuse", writing)
    else:
        conversion = write_fixed_folder(model, folder, fix, writing)
    assert conversion.verdict
    download = pack_for_download(folder, step.destination, progress)
    return replace(answer, written_fix=WrittenFix(step.fix_index, download, conversion.verdict, conversion.notes))
