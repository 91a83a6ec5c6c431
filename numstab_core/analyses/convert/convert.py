"""`convert`: to compressed-tensors for a model's folder in few bits, to ONNX, to GGUF, or tensor by tensor."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from numstab_core.analyses.convert.cast_choice import only_checkpoint
from numstab_core.analyses.convert.cast_survey import OVERFLOW_CHOICES
from numstab_core.analyses.convert.conversion import Conversion
from numstab_core.analyses.convert.tensor_by_tensor import convert_tensors
from numstab_core.analyses.plan.saved_plan import Fix, Plan
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent
from numstab_core.engine.quantising.schemes import ALSO_FORMATS, PRESETS, Scheme, parse_scheme
from numstab_core.exporters.compressed_tensors.writable_formats import is_writable
from numstab_core.exporters.libraries import check_libraries
from numstab_core.exporters.onnx.writable_formats import check_scheme
from numstab_core.files.quantised.config import config_in
from numstab_core.files.sources.checkpoint import Source, as_place, open_source
from numstab_core.files.sources.companions import home_of, stray_parts
from numstab_core.files.sources.grouping import model_folder
from numstab_core.files.sources.onnx_files import graph_at, is_graph
from numstab_core.files.tensor import ReadOptions
from numstab_core.files.writers.destination import absolute_destination, check_free, is_gguf, is_one_file
from numstab_core.models.inputs.prompt import DataPath, InputOptions
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.scaled.targets import GgmlFormat, ScaledFormat, parse_formats
from numstab_core.tensors.converting.format_patterns import KEEP, check_writable, parse_formats_by_pattern
from numstab_core.tensors.converting.selection import FormatsByPattern, without_parts


def convert(
    source: Any,
    destination: str | os.PathLike[str],
    format: str | Mapping[str, str] = "bf16",
    *,
    overflow: Literal["refuse", "keep", "saturate"] = "refuse",
    untyped: str | None = None,
    plan: Plan | DataPath | None = None,
    template: DataPath | None = None,
    inputs: Any = None,
    data: DataPath | Sequence[DataPath] | None = None,
    progress: Progress = silent,
    announce: Callable[[str], None] = lambda note: None,
) -> Conversion:
    """Write `source`, which is anything that `scan` takes, to a new folder or one .safetensors file.

    `format` may map tensors' names, or patterns with `*`, to formats; what it leaves out stays as it is.
    A tensor that would overflow is refused, kept as it is, or saturated. On any error nothing is written.

    In a scaled format, such as "int4:group64", a Hugging Face model's folder becomes one that from_pretrained loads,
    with its linear layers rounded to nearest. `quantize` does better, with data. If vLLM could not load that folder,
    `announce` is told why before the work starts, and the result's notes say so too.

    An .onnx file becomes another, if the destination's name ends so: in "fp16", in int8 or int4 with patterns for its
    nodes, or by the first fix of a `plan`, which may be its file. The written graph is run against the original, on
    `inputs` or `data` as for `trace`. With a `plan`, a diffusers model becomes a folder in fp16 that has the fix in its
    weights, and is run in the same way.

    A language model becomes a file for llama.cpp, if the destination's name ends in .gguf, and that is run too. For a
    kind of model that numstab cannot lay out itself, `template` is any GGUF of the same model.
    """
    if overflow not in OVERFLOW_CHOICES:
        raise NumstabError(f"overflow must be {', '.join(OVERFLOW_CHOICES)}, not {overflow!r}.")
    path = absolute_destination(destination)
    check_free(path)
    if is_gguf(path) and plan is None:
        return _convert_to_gguf(source, path, format, overflow, template, InputOptions(inputs, data=data), progress)
    if is_graph(path) and not template:
        how = _graph_formats(format) if plan is None else _first_fix(plan)
        return _convert_graph(source, path, how, overflow, InputOptions(inputs, data=data), progress)
    by_pattern = parse_formats_by_pattern(_schemes_as_formats(format))
    if template or any(isinstance(format, GgmlFormat) for format in by_pattern.values()):
        raise NumstabError("llama.cpp's formats and templates are for GGUF. End the destination's name in .gguf.")
    if plan is not None and not is_one_file(path) and not is_gguf(path):
        return _convert_by_plan(source, path, _first_fix(plan), InputOptions(inputs, data=data), progress)
    if plan is not None or inputs is not None or data is not None:
        raise NumstabError("A plan is for writing an .onnx file or a folder, and inputs are for that or a .gguf file.")
    if is_one_file(path):
        check_writable(by_pattern.values())
    untyped_formats = parse_formats(untyped) if untyped else ()
    opened = open_source(source, ReadOptions(untyped_formats, progress))
    return convert_source(opened, path, by_pattern, overflow, progress, announce)


def convert_source(
    source: Source,
    destination: Path,
    by_pattern: FormatsByPattern,
    overflow: str,
    progress: Progress,
    announce: Callable[[str], None] = lambda note: None,
) -> Conversion:
    """Convert a checkpoint that is already open, for `convert` and for the dashboard.

    A model's folder in scaled formats that transformers can load becomes compressed-tensors. All else is converted
    tensor by tensor.
    """
    strays = stray_parts([shard.part for shard in only_checkpoint(source).shards])
    source, by_pattern = without_parts(source, by_pattern, strays)
    scaled = [format for format in by_pattern.values() if isinstance(format, ScaledFormat)]
    folder = _hugging_face_folder(source) if scaled and not is_one_file(destination) else None
    if folder is None:
        return convert_tensors(source, destination, by_pattern, overflow, progress)

    unloadable = [format for format in scaled if not is_writable(format)]
    if unloadable:
        needs_packing = any(is_writable(format) and not format.element.scalar for format in scaled)
        if needs_packing:
            raise NumstabError(
                f"No model can be loaded in {unloadable[0].name}, so it cannot be mixed with integers or fp4."
            )
        return convert_tensors(source, destination, by_pattern, overflow, progress)

    check_libraries(for_gguf=False)
    progress(0, "Loading transformers")
    # These load torch.
    from numstab_core.analyses.convert.model_folder import convert_model
    from numstab_core.exporters.compressed_tensors.folder_loader import NotLoadableError

    try:
        return convert_model(source, folder, destination, by_pattern, overflow, progress, announce)
    except NotLoadableError as reason:
        raise NumstabError(f"{source.label} cannot be written in {scaled[0].name}. {reason}") from reason


def _graph_formats(format: str | Mapping[str, str]) -> str | dict[str, Scheme | None]:
    """A graph's one floating-point format, or the scheme for each pattern of its nodes, with None for fp32."""
    names = format if isinstance(format, Mapping) else {"*": format}
    schemes = {pattern: parse_scheme(FP32.name if name == KEEP else name) for pattern, name in names.items()}
    if not any(isinstance(scheme.weights, ScaledFormat) for scheme in schemes.values()):
        if list(schemes) != ["*"]:
            raise NumstabError("A graph takes one format. A plan says which of its nodes stay in fp32.")
        return schemes["*"].name
    quantised = {pattern: scheme for pattern, scheme in schemes.items() if scheme.weights is not FP32}
    for scheme in quantised.values():
        check_scheme(scheme)
    return {pattern: quantised.get(pattern) for pattern in schemes}


def _first_fix(plan: Plan | DataPath) -> Fix:
    return (plan if isinstance(plan, Plan) else Plan.load(plan)).fixes[0]


def _convert_by_plan(
    source: Any, destination: Path, fix: Fix, input_options: InputOptions, progress: Progress
) -> Conversion:
    # These load torch and transformers.
    from numstab_core.analyses.convert import fixed_folder
    from numstab_core.backends.torch.memory import RunOptions
    from numstab_core.models.sources.model_source import ModelSource
    from numstab_core.models.sources.open_model import open_model
    from numstab_core.models.tasks.registry import OutputOptions

    fixed_folder.check_foldable(fix)
    model = open_model(ModelSource.of(source), input_options, OutputOptions(), RunOptions(), progress)
    return fixed_folder.write_fixed_folder(model, destination, fix, progress)


def _convert_graph(
    source: Any,
    destination: Path,
    how: Fix | str | dict[str, Scheme | None],
    overflow: str,
    input_options: InputOptions,
    progress: Progress,
) -> Conversion:
    is_location = isinstance(source, str | os.PathLike)
    graph_file = graph_at(as_place(source), progress) if is_location else None
    if graph_file is None:
        raise NumstabError("Only an ONNX model can be written as .onnx. Export yours first, as with torch.onnx.export.")
    # These load torch and onnxruntime.
    from numstab_core.analyses.convert import onnx_graph, quantised_graph
    from numstab_core.backends.torch.memory import RunOptions
    from numstab_core.models.sources.model_source import ModelSource
    from numstab_core.models.sources.open_model import open_model
    from numstab_core.models.tasks.registry import OutputOptions

    if not isinstance(how, dict):
        onnx_graph.check_writable(how)
    input_options = replace(input_options, apart=True)
    model = open_model(ModelSource((graph_file,)), input_options, OutputOptions(), RunOptions(), progress)
    if isinstance(how, dict):
        return quantised_graph.convert_to_quantised_graph(model, destination, how, progress)
    return onnx_graph.convert_graph(model, destination, how, overflow, progress)


def _convert_to_gguf(
    source: Any,
    destination: Path,
    format: str | Mapping[str, str],
    overflow: str,
    template: DataPath | None,
    input_options: InputOptions,
    progress: Progress,
) -> Conversion:
    # These load torch and transformers.
    from numstab_core.backends.torch.memory import RunOptions
    from numstab_core.exporters.gguf.planning import check_before_loading
    from numstab_core.models.sources.model_source import ModelSource
    from numstab_core.models.sources.open_model import open_model
    from numstab_core.models.sources.text_only import GGUF_HAS_NO_VISION, text_only
    from numstab_core.models.tasks.registry import OutputOptions

    model_source = ModelSource.of(source)
    check_before_loading(model_source, template, progress)
    from numstab_core.analyses.convert import gguf_file  # it needs the gguf extra, which has now been checked

    by_pattern = gguf_file.parse_gguf_formats(format)
    input_options = replace(input_options, apart=True, with_built_in_pictures=False)
    model = text_only(
        open_model(model_source, input_options, OutputOptions(), RunOptions(), progress), GGUF_HAS_NO_VISION
    )
    return gguf_file.convert_to_gguf(model, destination, by_pattern, overflow, template, progress)


def _schemes_as_formats(format: Any) -> Any:
    """Replace each scheme's name, such as W4A16, by the format of its weights.

    Raises NumstabError for a scheme that rounds activations too, since that needs data.
    """
    if isinstance(format, Mapping):
        return {pattern: _schemes_as_formats(name) for pattern, name in format.items()}
    name = str(format).strip().upper()
    if name not in PRESETS or name in ALSO_FORMATS:
        return format
    weights, activations = PRESETS[name]
    if activations:
        raise NumstabError(f"{name} rounds activations too, which `quantize` writes. Its weights are {weights}.")
    return weights


def _hugging_face_folder(source: Source) -> Path | None:
    """The model's folder, if the source is one Hugging Face model, and not a pipeline of several."""
    parts = {shard.part for shard in only_checkpoint(source).shards}
    homes = {home_of(part) for part in parts}
    if len(homes) != 1:
        return None
    (folder,) = homes
    if folder is None or not config_in(folder).model_type:
        return None
    has_model_weights = any(part.root or len(part.files) > 1 or model_folder(part.files[0]) for part in parts)
    return folder if has_model_weights else None
