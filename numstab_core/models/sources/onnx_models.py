"""Makes a subject of an ONNX file, with the task and the inputs that the files beside it imply."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from numstab_core.backends.onnx.declared import declared_inputs
from numstab_core.backends.onnx.graph import Graph
from numstab_core.backends.onnx.onnx_model import OnnxRunner
from numstab_core.backends.onnx.reading import read_graph, with_finite_constants
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.phrases import listed
from numstab_core.base.progress import Progress
from numstab_core.files.sources.onnx_files import companions_folder
from numstab_core.models.inputs.graph_inputs import graph_inputs
from numstab_core.models.inputs.processors import Processors, has_tokenizer
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs
from numstab_core.models.sources.subject import GraphSubject, batches_of
from numstab_core.models.tasks.embeddings import EmbeddingTask
from numstab_core.models.tasks.registry import task_for
from numstab_core.models.tasks.task import Task


def load(path: Path, prompt: InputOptions, progress: Progress, label: str | None = None) -> GraphSubject:
    progress(0, f"Loading {(label := label or path.name)}")
    graph = read_graph(path, label)
    task, inputs = _task_and_inputs(graph, companions_folder(path), prompt)
    task.has_float_indices = True
    runner = OnnxRunner(graph, batches_of(inputs.batches))
    subject = GraphSubject(tuple(runner.batches), label, task, runner=runner).described_by(inputs)
    if runner.also_scored:
        sources = listed(runner.also_scored[:4])
        note = f"Outputs such as indices are also judged by the scores that they are picked from: {sources}."
        subject = replace(subject, notes=(*subject.notes, note))
    try:
        return _with_finite_reference(subject)
    except NumstabError as error:
        if not inputs.is_made_up:
            raise
        raise NumstabError(f"{error} {inputs.note} Give your own as data, or other sizes for the free axes.") from error


def _task_and_inputs(graph: Graph, folder: Path, prompt: InputOptions) -> tuple[Task, PreparedInputs]:
    """Where the files beside the graph cannot be used, made-up inputs still can, unless the user has given text."""
    declared, bare = declared_inputs(graph), Task(Processors(label=graph.label))
    try:
        return (task := _task(graph, folder)), graph_inputs(declared, task.companions, task.style, prompt)
    except NumstabError:
        raise
    except Exception as error:
        problem = f"The tokenizer or preprocessor beside {graph.label} cannot be used: {one_line(error).rstrip('.')}."
        if prompt.text is not None or prompt.data is not None or prompt.image:
            raise NumstabError(f"{problem} Give its inputs as arrays, in an .npz file.") from error
    inputs = graph_inputs(declared, bare.companions, bare.style, prompt)
    return bare, replace(inputs, note=f"{problem} {inputs.note}")


def _with_finite_reference(subject: GraphSubject) -> GraphSubject:
    """A graph whose mask's constant was cast gives NaN in fp32 too, which would hide that the cast is the cause."""
    first = subject.runner.with_batches(subject.batches[:2])
    outputs = [run.outputs[0] for run in first.run_reference()]
    if subject.task.scorer(outputs, first.batches).finite or not (graph := with_finite_constants(first.graph)):
        return subject
    note = "The graph has infinite constants. For the fp32 reference, they were replaced by fp32's largest value."
    return replace(subject, runner=OnnxRunner(graph, subject.batches), notes=(*subject.notes, note))


def _task(graph: Graph, folder: Path) -> Task:
    """An export need not have the head that its config names, so the outputs' names must bear that out."""
    if not (has_tokenizer(folder) or any(folder.glob("*config.json"))):
        return Task(Processors(None, folder, graph.label))
    from transformers import PreTrainedConfig  # it is slow to import

    from numstab_core.models.sources import configs

    config, outputs = PreTrainedConfig(), {each.name for each in graph.main.outputs}
    task: Task | None = None
    with suppress(Exception):  # the graph runs, whether or not transformers knows its architecture
        config = configs.read_config(folder, graph.label, is_quantised=True)
        if outputs & {"logits", "start_logits"} and not config.is_encoder_decoder:
            task = task_for(configs.without_weights(config, graph.label), Processors(config, folder, graph.label))
    if task is None or isinstance(task, EmbeddingTask):
        embeds = "last_hidden_state" in outputs and not config.is_encoder_decoder
        task = (EmbeddingTask if embeds else Task)(Processors(config, folder, graph.label))
    task.written_batches = 0
    return task
