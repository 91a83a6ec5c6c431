"""Opens the model that a request names, within what the server allows."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent
from numstab_core.examples import catalogue, example_files, gallery, transformer, unstable
from numstab_core.files.sources.exported_files import export_in
from numstab_core.files.sources.file_versions import unchanged, versions_of
from numstab_core.files.sources.grouping import model_files
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.sources.model_source import ModelSource, fetched
from numstab_core.models.sources.open_model import open_model
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer, SourceFiles
from numstab_core.service.requests import InputSpec, SourceSpec, inputs_of
from numstab_core.service.working.models.kept_model import KeptModel, version_of
from numstab_core.service.working.sources import allowed_place, onnx_file_of

_LAST_MODEL = KeptModel()


def open_requested_model(
    source: SourceSpec,
    inputs: InputSpec,
    batching: InputOptions,
    run_options: RunOptions,
    access: Access,
    progress: Progress,
) -> LoadedModel:
    """`batching` says how the analysis wants its inputs. If they are `apart`, each line of the text is a batch."""
    lines = inputs.text.splitlines() if batching.apart and not inputs.with_built_in else [inputs.text]
    texts = [line for line in lines if line.strip()]
    if source.location == catalogue.TRANSFORMER:
        return transformer.load_example(batching.apart and (inputs.with_built_in or not texts), texts)
    if source.location == catalogue.UNSTABLE:
        return unstable.load_unstable(source.label)
    if source.location == catalogue.GRAPH:
        from numstab_core.examples.onnx_example import load_graph  # it needs the onnx extra

        return load_graph(source.label, progress)
    if source.location in catalogue.EXHIBITS:
        return gallery.GALLERY[source.location.removeprefix(catalogue.GALLERY)].load(source.label)
    if source.location in catalogue.WITH_FILES:
        progress(0, f"Making {source.label}")
        example = ModelSource((example_files.path_of(source.location),), label=source.label)
        small = replace(batching, input_size=example_files.INPUT_SIZE)
        return open_model(example, small, OutputOptions(), run_options, progress)
    input_options = replace(
        batching,
        text=texts or None,
        target=inputs.target or None,
        data=access.paths(inputs.data) if inputs.data else None,
        with_built_in=inputs.with_built_in,
        axes=inputs.axes,
    )
    model_source = _model_source(source, access, progress)
    outputs = OutputOptions(inputs.output_kind)
    open_anew = partial(open_model, model_source, input_options, outputs, run_options, progress)
    return _LAST_MODEL.opened(version_of(model_source, progress), (inputs, batching), run_options, open_anew)


def reopen_model(
    answer: Answer, batching: InputOptions, run_options: RunOptions, access: Access, progress: Progress
) -> LoadedModel:
    """Open an answer's model with its inputs, for a follow-up. Raises NumstabError if its files have changed."""
    assert answer.model
    paths_then = {path for path, _ in answer.files.stamps}
    paths_now = {path for path, _ in files_of_model(answer.model, access).stamps}
    is_another_commit = paths_then and paths_now and paths_then.isdisjoint(paths_now)
    if is_another_commit or not unchanged(answer.files.stamps):
        raise NumstabError(f"{answer.subject} has changed since it was opened. Open it again.")
    return open_requested_model(answer.model, inputs_of(answer.request), batching, run_options, access, progress)


def files_of_model(source: SourceSpec, access: Access) -> SourceFiles:
    """The versions of a model's files. Take them before loading it, so that a change while it runs shows too."""
    if source.upload or source.location in catalogue.EXAMPLES:  # these never change
        return SourceFiles()
    place = allowed_place(source, access)
    if not isinstance(place, Path):  # the Hub's cache has a folder for each commit, whose files never change
        return SourceFiles(versions_of(fetched(place, "config", silent).glob("*.json")))
    graph_file = export_in([place]) or onnx_file_of(source, access, silent)
    return SourceFiles(versions_of([*model_files(place), graph_file] if graph_file else model_files(place)))


def _model_source(source: SourceSpec, access: Access, progress: Progress) -> ModelSource:
    """It never has a script, so nothing that a browser sends is run as code."""
    place = allowed_place(source, access)
    graph_file = export_in([place]) or onnx_file_of(source, access, progress)
    if graph_file:
        return ModelSource((graph_file,), label=None if source.upload else source.label)
    return ModelSource(
        (place,),
        label=source.label if source.upload else None,
        locate_base=lambda base: allowed_place(SourceSpec(base), access),
    )
