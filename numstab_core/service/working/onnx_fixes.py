"""What only an ONNX graph is asked: its free axes, and a fix as a file."""

from dataclasses import replace
from pathlib import Path

from numstab_core.base.progress import Progress, stage_progress
from numstab_core.files.sources.onnx_files import companions_folder
from numstab_core.models.inputs.processors import has_tokenizer
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer, WrittenOnnxFix
from numstab_core.service.requests import PlanRequest, SourceSpec, WriteOnnxFix
from numstab_core.service.working.checkpoints import pack_for_download
from numstab_core.service.working.sources import onnx_file_of


def free_axes(given: SourceSpec, access: Access, progress: Progress) -> dict[str, int]:
    """A graph's free axes with their usual sizes. There are none to choose if the files beside it make its inputs."""
    from numstab_core.backends.onnx.declared import declared_inputs  # they need the onnx extra
    from numstab_core.backends.onnx.reading import read_graph
    from numstab_core.models.inputs import made_up

    path = onnx_file_of(given, access, progress)
    if path is None:
        return {}
    folder = companions_folder(path)
    if has_tokenizer(folder) or (folder / "preprocessor_config.json").is_file():
        return {}
    return made_up.free_axes(declared_inputs(read_graph(path, given.label)))


def write_fix(answer: Answer, step: WriteOnnxFix, access: Access, progress: Progress) -> Answer:
    """Add the graph, converted by one of the plan's fixes, as a file to download."""
    from numstab_core.analyses.convert.onnx_graph import convert_graph  # they load torch
    from numstab_core.service.working.model_runs import open_model_to_fix

    assert answer.plan
    assert isinstance(answer.request, PlanRequest)
    model = open_model_to_fix(answer.request, access, stage_progress(progress, 0, 0.2))
    fix = answer.plan.fixes[step.fix_index]
    folder = access.uploads / step.destination.folder / f"{Path(model.label).stem}_{fix.format}"
    conversion = convert_graph(model, folder / f"{folder.name}.onnx", fix, "refuse", stage_progress(progress, 0.2, 1))
    assert conversion.verdict
    download = pack_for_download(folder, step.destination, progress)
    return replace(answer, written_fix=WrittenOnnxFix(step.fix_index, download, conversion.verdict, conversion.notes))
