"""Converts a model's folder with nearest rounding, in the formats that were asked for its stored tensors."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from numstab_core.analyses.quantize.writable_groups import EXPERTS_TAKE, ONE_FOR_ALL
from numstab_core.analyses.trace.calibration import fused_ranges
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import CPU
from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.phrases import listed
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.precision import IN_FP32, LayerFormats
from numstab_core.engine.quantised_layers import Calibration, Layer, LayerKind, formats_of, refitted_notes
from numstab_core.engine.schemes import Scheme
from numstab_core.exporters.compressed_tensors.checkpoint_layout import (
    ALL,
    EXPERTS,
    CheckpointLayout,
    bytes_of,
    format_for,
)
from numstab_core.exporters.compressed_tensors.folder_exporter import CompressedTensorsExporter
from numstab_core.exporters.compressed_tensors.folder_loader import NotLoadableError
from numstab_core.exporters.compressed_tensors.writable_formats import needs_bf16
from numstab_core.exporters.safetensors_files import (
    Conversion,
    Surveyed,
    chosen_casts,
    only_checkpoint,
    sentences,
    surveyed,
)
from numstab_core.files.quantised.config import config_in
from numstab_core.files.readers.safetensors import DTYPE_OF
from numstab_core.files.sources.checkpoint import Source
from numstab_core.files.sources.companions import ADAPTER_CONFIG
from numstab_core.files.writers import destination as output
from numstab_core.models.sources import configs, pretrained
from numstab_core.numerics.formats import FORMATS, FP32, MODEL_FORMATS, Format, format_of
from numstab_core.numerics.scaled.targets import ScaledFormat, Target, parse_scaled
from numstab_core.tensors.converting.selection import without_parts


def convert_model(
    source: Source,
    folder: Path,
    destination: Path,
    by_pattern: dict[str, Target | None],
    overflow: str,
    progress: Progress,
) -> Conversion:
    in_subfolders = [shard for shard in only_checkpoint(source).shards if shard.path.parent != folder]
    source, by_pattern = without_parts(source, by_pattern, [shard.part for shard in in_subfolders])
    components = [shard.path for shard in in_subfolders]
    checkpoint = only_checkpoint(source)
    chosen = chosen_casts(checkpoint, by_pattern)
    with isolated(CPU):
        schemes = tuple(
            Scheme(format.name, format) for format in by_pattern.values() if isinstance(format, ScaledFormat)
        )
        contents = replace(_contents(folder, source.label), schemes=schemes)
        survey = surveyed(chosen, overflow, stage_progress(progress, 0, 0.25))
        plan = _Plan(contents, survey)
        exporter = CompressedTensorsExporter(plan.contents, TorchModel(contents.model), plan.others, components)
        precision = replace(IN_FP32, layers={layer.weight: formats for layer, formats in plan.formats.items()})
        with output.drafting(destination) as draft:
            stayed_behind = exporter.write(precision, draft, stage_progress(progress, 0.25, 0.9))
            progress(0.9, "Loading the folder with from_pretrained")
            exporter.open(precision, draft)
            written = dict(_written(draft, plan))
    stored = {name: written.get(plan.bare(name)) for name in checkpoint.tensors}
    found = {name: own for name, own in stored.items() if own}
    tied = {plan.bare(name) for name in contents.model.all_tied_weights_keys}
    notes = survey.notes | {
        "Left unquantised, since transformers cannot load them in this format": [
            name
            for name, (format, _) in found.items()
            if isinstance(survey.casts[name].format, ScaledFormat) and format in FORMATS
        ],
        "Left out as not part of the model": [n for n, own in stored.items() if not own and plan.bare(n) not in tied],
        "vLLM needs one format for each of": plan.mixed,
        "Copied as they are": [path.relative_to(folder).as_posix() for path in components],
        **stayed_behind,
    }
    return Conversion(
        str(destination),
        sum(checkpoint.tensors[name].stored_bytes for name in found),
        sum(size for _, size in found.values()),
        {name: format for name, (format, _) in found.items()},
        tuple(survey.overflowed),
        (
            *sentences(notes),
            *refitted_notes(plan.asked.items()),
            *["fp4 loads only in bf16, so everything else is stored in bf16."] * plan.has_fp4,
            "from_pretrained loads it, with compressed-tensors.",
        ),
    )


def _contents(folder: Path, label: str) -> CheckpointLayout:
    if config_in(folder).method:
        raise NotLoadableError(f"{label} is already quantised. Convert it to bf16 first, or start from the original.")
    if (folder / ADAPTER_CONFIG).is_file():
        raise NotLoadableError(f"{label} has an adapter. Merge it into its base, and convert the result.")
    try:
        with transformers_silenced():
            loaded = pretrained.loaded_from(folder, label)
    except Exception as error:
        raise NotLoadableError(str(error) if isinstance(error, NumstabError) else one_line(error)) from error
    if not configs.named_class(loaded.model.config) and loaded.unused:
        raise NotLoadableError(f"transformers has no class for all of {label}.")
    return CheckpointLayout(loaded.model, loaded.origin, loaded.origin.dtype)


class _Plan:
    """From formats by stored name to formats by layer."""

    def __init__(self, contents: CheckpointLayout, survey: Surveyed) -> None:
        self._prefix = f"{contents.model.base_model_prefix}."
        self._wanted = {self.bare(name): cast.format for name, cast in survey.casts.items()}
        self._wanted |= {
            self.bare(name): None for name in survey.broken if isinstance(survey.casts[name].format, ScaledFormat)
        }
        self.asked: dict[Layer, Target] = {}
        self.mixed: list[str] = []
        fitted: dict[Layer, ScaledFormat] = {}
        for name, group in contents.groups(
            layer for layer in contents.pieces if layer.part.is_usually_quantised
        ).items():
            wanted = {
                layer: {self._of(f"{piece.module}.weight") for piece in contents.pieces[layer]} for layer in group
            }
            self.mixed += [name] * (len(set().union(*wanted.values())) > 1 and name not in (ALL, EXPERTS))
            for layers in self._sharing(name, group, wanted):
                format, *others = set().union(*(wanted[layer] for layer in layers))
                if isinstance(format, ScaledFormat) and not others and (found := format_for(layers, format)):
                    fitted |= dict.fromkeys(layers, found)
                    self.asked |= dict.fromkeys(layers, format)
        self._check_most_is_loadable(contents, fitted)
        self.has_fp4 = any(map(needs_bf16, fitted.values()))
        self.contents = replace(contents, dtype=FORMATS["bf16"] if self.has_fp4 else self._type_of_rest(contents))
        ranges = Calibration(weights=fused_ranges(contents.model, list(fitted), fitted.values()))
        self.formats: dict[Layer, LayerFormats] = {
            layer: formats_of(layer, Scheme(format.name, format), ranges, self.contents.dtype)
            for layer, format in fitted.items()
        }

    @staticmethod
    def _sharing(name: str, group: list[Layer], wanted: Mapping[Layer, set[Target | None]]) -> list[list[Layer]]:
        """The layers that transformers itself needs in one format."""
        if name == ALL:
            return list(
                filter(None, [[layer for layer in group if any(isinstance(f, ScaledFormat) for f in wanted[layer])]])
            )
        return [group] if name == EXPERTS else [[layer] for layer in group]

    def bare(self, name: str) -> str:
        """Files may lack the base model's prefix, or have old names for a norm's weights."""
        return name.removeprefix(self._prefix).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def _of(self, name: str) -> Target | None:
        return self._wanted.get(self.bare(name))

    def _check_most_is_loadable(self, contents: CheckpointLayout, fitted: Mapping[Layer, ScaledFormat]) -> None:
        left = [layer for layer in contents.layers if layer.part.is_usually_quantised and layer not in fitted]
        names = {layer: [layer.name, *(piece.module for piece in contents.pieces.get(layer, ()))] for layer in left}
        left = [
            layer
            for layer in left
            if any(isinstance(self._of(f"{name}.weight") or self._of(name), ScaledFormat) for name in names[layer])
        ]
        if sum(layer.size for layer in left) < sum(layer.size for layer in fitted):
            return
        if any(layer.part is LayerKind.EXPERTS and layer in contents.pieces for layer in left):
            raise NotLoadableError(EXPERTS_TAKE)
        if contents.unpacks_as_it_loads and any(layer in contents.pieces for layer in left):
            raise NotLoadableError(ONE_FOR_ALL)
        classes = f", such as its {listed(sorted({layer.module_class for layer in left}))}" if left else ""
        raise NotLoadableError(f"transformers cannot load most of these layers quantised{classes}.")

    def _type_of_rest(self, contents: CheckpointLayout) -> Format:
        """One format that is asked for all that is not scaled, or else the source's."""
        plain = {format for format in self._wanted.values() if not isinstance(format, ScaledFormat)}
        only = plain.pop() if len(plain) == 1 else None
        return only if isinstance(only, Format) and only.name in (FP32.name, *MODEL_FORMATS) else contents.dtype

    def others(self, quantised: Collection[Layer]) -> Iterator[tuple[str, Tensor, torch.dtype]]:
        """All other tensors, each with its type. What would overflow has been refused or kept, or else saturates."""
        for name, tensor, dtype in self.contents.others(quantised):
            if isinstance(format := self._of(name), Format) and tensor.is_floating_point():
                if format.largest < FORMATS["bf16"].largest:
                    tensor = tensor.clamp(-format.largest, format.largest).where(tensor.isfinite(), tensor)
                dtype = getattr(torch, format.dtype.name)
            yield name, tensor, dtype


def _written(draft: Path, plan: _Plan) -> Iterator[tuple[str, tuple[str, int]]]:
    """The format and the bytes of each tensor of floats, under its bare name."""
    for file in draft.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                own = tensors.get_slice(name)
                if format := format_of(DTYPE_OF[own.get_dtype()]):
                    yield plan.bare(name), (format.name, math.prod(own.get_shape()) * format.bits // 8)
    for layer, pieces in plan.contents.pieces.items():
        if layer.part is LayerKind.EXPERTS and layer not in plan.formats:  # these are written as one stack
            size = layer.size * plan.contents.dtype.bits // 8 // len(pieces)
            yield from ((plan.bare(f"{piece.module}.weight"), (plan.contents.dtype.name, size)) for piece in pieces)
    for layer, formats in plan.formats.items():
        assert formats.weights
        size, pieces = (
            bytes_of(layer, parse_scaled(formats.weights.format), plan.contents.dtype),
            plan.contents.pieces[layer],
        )
        yield from (
            (plan.bare(f"{piece.module}.weight"), (formats.weights.format, size // len(pieces))) for piece in pieces
        )
