"""Loads an ONNX file, with the task and the inputs that the files beside it imply."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from numstab_core.backends.backend import BackendModel
from numstab_core.backends.onnx.declared import declared_inputs
from numstab_core.backends.onnx.graph import Graph
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.reading import read_graph, with_finite_constants
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.phrases import listed
from numstab_core.base.progress import Progress
from numstab_core.files.sources.onnx_files import companions_folder
from numstab_core.models.inputs.graphs.graph_inputs import adapted_batch, graph_inputs
from numstab_core.models.inputs.processors import Processors, has_tokenizer
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs
from numstab_core.models.inputs.text_inputs import TextStyle
from numstab_core.models.sources.loaded_model import LoadedModel, batches_of
from numstab_core.models.tasks.embeddings import EmbeddingTask
from numstab_core.models.tasks.registry import task_for
from numstab_core.models.tasks.task import Task

_QUANTISED_OP = re.compile("Quantize|Integer|^QLinear|^QGemm|^QAttention|^QMoE|NBits|Bnb4")


def load(path: Path, input_options: InputOptions, progress: Progress, label: str) -> LoadedModel:
    progress(0, f"Loading {label}")
    graph = read_graph(path, label)
    task, inputs = _task_and_inputs(graph, companions_folder(path), input_options)
    task.has_float_indices = True
    task.has_fixed_sizes = not any(spec.can_grow for spec in declared_inputs(graph))
    executable = OnnxModel(graph)
    model = LoadedModel(executable, batches_of(inputs.batches), label, task, unread=task.unread).described_by(inputs)
    if executable.also_scored:
        sources = listed(executable.also_scored[:4])
        note = f"Outputs such as indices are also judged by the scores that they are picked from: {sources}."
        model = replace(model, notes=(*model.notes, note))
    try:
        return _with_finite_reference(model, graph)
    except NumstabError as error:
        if not inputs.is_made_up:
            raise
        raise NumstabError(f"{error} {inputs.note} Give your own as data, or other sizes for the free axes.") from error


def load_beside(path: Path, label: str, reference: LoadedModel) -> OnnxModel:
    """A graph that takes the reference's batches, and is scored on the same inner values if that is a graph too."""
    graph = read_graph(path, label)
    declared = declared_inputs(graph)
    executable = OnnxModel(graph, lambda batch: Batch((), adapted_batch(declared, batch.args, batch.kwargs, label)))
    if isinstance(reference.executable, OnnxModel):
        shared = [name for name in reference.executable.also_scored if name in graph.makers]
        executable.also_scored = shared or executable.also_scored
    return executable


def processors_beside(path: Path, label: str) -> Processors:
    """The config, the tokenizer and the preprocessor of a graph, as far as it has any."""
    folder = companions_folder(path)
    if not (folder / "config.json").is_file():
        return Processors(None, folder, label)
    from numstab_core.models.sources.hugging_face import configs, pretrained  # transformers is slow to import

    # The graph runs whether or not transformers knows its architecture.
    with suppress(NumstabError), pretrained.explaining("Its config cannot be used"):
        return Processors(configs.read_config(folder, label, is_quantised=True), folder, label)
    return Processors(None, folder, label)


def inputs_for(model: BackendModel, processors: Processors, style: TextStyle, options: InputOptions) -> PreparedInputs:
    """Make a loaded graph's inputs with these processors."""
    assert isinstance(model, OnnxModel)
    return graph_inputs(declared_inputs(model.graph), processors, style, options)


def quantised_formats(graph: Graph) -> tuple[str, ...]:
    """The narrowest format of the graph's quantised nodes, or nothing if it has none."""
    nodes = [node for node in graph.nodes.values() if _QUANTISED_OP.search(node.op)]
    if not nodes:
        return ()
    constant_types = {values.dtype.name for values in graph.constants.values()}
    if any(name.startswith("float8") for name in constant_types):
        return ("fp8_e4m3",)
    bits = [attribute.i for node in nodes for attribute in node.proto.attribute if attribute.name == "bits"]
    bits += [4 for name in constant_types if name.endswith("int4")]
    return (f"int{min(bits, default=8)}",)


def _task_and_inputs(graph: Graph, folder: Path, options: InputOptions) -> tuple[Task, PreparedInputs]:
    """Where the files beside the graph cannot be used, made-up inputs still can, unless the user has given text."""
    declared, bare = declared_inputs(graph), Task(Processors(label=graph.label))
    try:
        task = _task(graph, folder)
        return task, graph_inputs(declared, task.processors, task.style, options)
    except NumstabError:
        raise
    except Exception as error:
        problem = f"The tokenizer or preprocessor beside {graph.label} cannot be used: {one_line(error).rstrip('.')}."
        if options.text is not None or options.data is not None or options.image:
            raise NumstabError(f"{problem} Give its inputs as arrays, in an .npz file.") from error
    inputs = graph_inputs(declared, bare.processors, bare.style, options)
    return bare, replace(inputs, note=f"{problem} {inputs.note}")


def _with_finite_reference(model: LoadedModel, graph: Graph) -> LoadedModel:
    """Undo the infinite constants of a graph that was cast. They give NaN in fp32 too, which would hide the cause."""
    batches = model.batches[:2]
    outputs = [execution.outputs[0] for execution in model.executable.run(batches)]
    mended = None if model.task.scorer(outputs, batches).finite else with_finite_constants(graph)
    if mended is None:
        return model
    note = "The graph has infinite constants. For the fp32 reference, they were replaced by fp32's largest value."
    return replace(model, executable=OnnxModel(mended), notes=(*model.notes, note))


def _task(graph: Graph, folder: Path) -> Task:
    """The task that the graph's config implies. An export need not have that head, so its outputs must bear it out."""
    if not (has_tokenizer(folder) or any(folder.glob("*config.json"))):
        return Task(Processors(None, folder, graph.label))
    from transformers import PreTrainedConfig  # it is slow to import

    from numstab_core.models.sources.hugging_face import configs, pretrained

    config = PreTrainedConfig()
    outputs = {output.name for output in graph.main.outputs}
    task: Task | None = None
    # The graph runs whether or not transformers knows its architecture.
    with suppress(NumstabError), pretrained.explaining("Its config cannot be used"):
        config = configs.read_config(folder, graph.label, is_quantised=True)
        if outputs & {"logits", "start_logits"} and not config.is_encoder_decoder:
            task = task_for(configs.without_weights(config, graph.label), Processors(config, folder, graph.label))
    if task is not None and not isinstance(task, EmbeddingTask):
        return task
    processors = Processors(config, folder, graph.label)
    gives_embeddings = "last_hidden_state" in outputs and not config.is_encoder_decoder
    return EmbeddingTask(processors) if gives_embeddings else Task(processors)
