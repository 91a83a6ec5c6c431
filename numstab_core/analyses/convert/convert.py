"""`convert`: to compressed-tensors for a model's folder in a scaled format, to ONNX, or else tensor by tensor."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from numstab_core.analyses.plan.saved_plan import Fix, Plan
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent
from numstab_core.engine.schemes import ALSO_FORMATS, PRESETS
from numstab_core.exporters.compressed_tensors.writable_formats import check_libraries, is_writable
from numstab_core.exporters.safetensors_files import OVERFLOW_CHOICES, Conversion, convert_tensors, only_checkpoint
from numstab_core.files.quantised.config import config_in
from numstab_core.files.sources.checkpoint import Source, as_place, open_source
from numstab_core.files.sources.companions import home_of, stray_parts
from numstab_core.files.sources.grouping import model_folder
from numstab_core.files.sources.onnx_files import graph_at, is_graph
from numstab_core.files.tensor import ReadOptions
from numstab_core.files.writers import destination as output
from numstab_core.models.inputs.prompt import InputOptions, Place
from numstab_core.numerics.scaled.targets import ScaledFormat, Target, parse_formats
from numstab_core.tensors.converting.format_patterns import check_writable, parse_formats_by_pattern
from numstab_core.tensors.converting.selection import without_parts


def convert(
    source: Any,
    destination: str | os.PathLike[str],
    format: str | Mapping[str, str] = "bf16",
    *,
    overflow: Literal["refuse", "keep", "saturate"] = "refuse",
    untyped: str | None = None,
    plan: Plan | Place | None = None,
    inputs: Any = None,
    data: Place | Sequence[Place] | None = None,
    progress: Progress = silent,
) -> Conversion:
    """Write `source`, which is anything that `scan` takes, to a new folder or one .safetensors file.

    `format` may map tensors' names, or patterns with `*`, to formats; what it leaves out stays as it is.
    A tensor that would overflow is refused, kept as it is, or saturated. On any error nothing is written.

    In a scaled format, such as "int4:group64", a Hugging Face model's folder becomes one that from_pretrained loads,
    with its linear layers rounded to nearest. `quantize` does better, with data.

    An .onnx file becomes another, if the destination's name ends so: in "fp16", or by the first fix of a `plan`, which
    may be its file. The written graph is run against the original, on `inputs` or `data` as for `trace`.
    """
    if overflow not in OVERFLOW_CHOICES:
        raise NumstabError(f"overflow must be {', '.join(OVERFLOW_CHOICES)}, not {overflow!r}.")
    by_pattern, path = parse_formats_by_pattern(_without_schemes(format)), output.absolute(destination)
    output.check_free(path)
    if is_graph(path):
        return _convert_graph(
            source, path, _fix_or_format(plan, by_pattern), overflow, InputOptions(inputs, data=data), progress
        )
    if plan is not None or inputs is not None or data is not None:
        raise NumstabError("A plan and inputs are for writing an ONNX graph. End the destination's name in .onnx.")
    if output.is_one_file(path):
        check_writable(by_pattern.values())
    opened = open_source(source, ReadOptions(parse_formats(untyped) if untyped else (), progress))
    return convert_source(opened, path, by_pattern, overflow, progress)


def _fix_or_format(plan: Plan | Place | None, by_pattern: dict[str, Target | None]) -> Fix | str:
    if by_pattern.keys() != {"*"} or (format := by_pattern["*"]) is None:
        raise NumstabError("A graph takes one format. A plan says which of its nodes stay in fp32.")
    if plan is None:
        return format.name
    return (plan if isinstance(plan, Plan) else Plan.load(plan)).fixes[0]


def _convert_graph(
    source: Any, destination: Path, how: Fix | str, overflow: str, prompt: InputOptions, progress: Progress
) -> Conversion:
    is_place = isinstance(source, str | os.PathLike)
    graph_file = graph_at(as_place(source), progress) if is_place else None
    if graph_file is None:
        raise NumstabError("Only an ONNX model can be written as .onnx. Export yours first, as with torch.onnx.export.")
    # These load torch and onnxruntime.
    from numstab_core.analyses.convert import onnx_graph
    from numstab_core.backends.torch.memory import RunOptions
    from numstab_core.models.sources.model_source import ModelSource
    from numstab_core.models.sources.open_model import open_model
    from numstab_core.models.tasks.registry import OutputOptions

    onnx_graph.check_writable(how)
    model = open_model(ModelSource((graph_file,)), replace(prompt, apart=True), OutputOptions(), RunOptions(), progress)
    return onnx_graph.convert_graph(model, destination, how, overflow, progress)


def _without_schemes(format: Any) -> Any:
    """A scheme for weights alone stands for their format. Others need data, and so `quantize`."""
    if isinstance(format, Mapping):
        return {pattern: _without_schemes(own) for pattern, own in format.items()}
    if (name := str(format).strip().upper()) not in PRESETS or name in ALSO_FORMATS:
        return format
    if PRESETS[name][1]:
        raise NumstabError(
            f"{name} rounds activations too, which `quantize` writes. Its weights are {PRESETS[name][0]}."
        )
    return PRESETS[name][0]


def convert_source(
    source: Source, destination: Path, by_pattern: dict[str, Target | None], overflow: str, progress: Progress
) -> Conversion:
    strays = stray_parts([shard.part for shard in only_checkpoint(source).shards])
    source, by_pattern = without_parts(source, by_pattern, strays)
    scaled = [format for format in by_pattern.values() if isinstance(format, ScaledFormat)]
    folder = _model_in(source) if scaled and not output.is_one_file(destination) else None
    if folder is None or not all(map(is_writable, scaled)):
        if folder and any(is_writable(format) and not format.element.scalar for format in scaled):
            odd = next(format for format in scaled if not is_writable(format))
            raise NumstabError(f"No model can be loaded in {odd.name}, so it cannot be mixed with integers or fp4.")
        return convert_tensors(source, destination, by_pattern, overflow, progress)
    check_libraries()
    progress(0, "Loading transformers")
    from numstab_core.analyses.convert import model_folder as model_folder_conversion  # these load torch
    from numstab_core.exporters.compressed_tensors.folder_loader import NotLoadableError

    try:
        return model_folder_conversion.convert_model(source, folder, destination, by_pattern, overflow, progress)
    except NotLoadableError as reason:
        raise NumstabError(f"{source.label} cannot be written in {scaled[0].name}. {reason}") from reason


def _model_in(source: Source) -> Path | None:
    """The folder, if the source is one Hugging Face model, and not a pipeline of several."""
    parts = {shard.part for shard in only_checkpoint(source).shards}
    homes = {home_of(part) for part in parts}
    if len(homes) != 1 or (folder := homes.pop()) is None or not config_in(folder).model_type:
        return None
    is_its_weights = (part.root or len(part.files) > 1 or model_folder(part.files[0]) for part in parts)
    return folder if any(is_its_weights) else None
