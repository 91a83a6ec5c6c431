"""Which layers `quantize` may choose formats for, and what it has to say of the others before it starts."""

from collections.abc import Iterator

from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.engine.quantised_layers import Layer, chosen_layers, refitted_notes
from numstab_core.exporters.compressed_tensors.checkpoint_layout import (
    ALL_LAYERS_GROUP,
    EXPERTS,
    CheckpointLayout,
    loadable_format_for,
)
from numstab_core.exporters.compressed_tensors.vllm_limits import vllm_notes

_NOTED_UNQUANTISED_SHARE = 0.01  # of the weights; less is not worth a note
EXPERT_FORMATS_NOTE = "All experts must share one format: fp8_e4m3:channel, or int4 or int8 without :asym."
ONE_FORMAT_NOTE = "transformers must unpack this kind of model as it loads, so all layers get one format."


def writable_groups(
    layout: CheckpointLayout, settings: QuantizeSettings, label: str
) -> tuple[dict[str, list[Layer]], list[str]]:
    """Return the groups of layers that can be written in one of the formats, and notes on those that cannot.

    Raises NumstabError if there is no such group. `label` names the model in that message.
    """
    chosen = chosen_layers(layout.layers, settings.keep)
    if layout.unpacks_as_it_loads and any(scheme.activations for scheme in layout.schemes):
        raise NumstabError(
            f"{ONE_FORMAT_NOTE} It would not round their activations, so give formats for weights alone."
        )

    # A layer that the user keeps stays in its group, and holds that back, unless the group is the whole model.
    loadable = [layer for layer in layout.stored_matrices if layer in chosen or not layout.unpacks_as_it_loads]
    writable = {}
    partly_kept = []
    without_a_format = []
    for name, layers in layout.groups(loadable).items():
        if not set(layers) <= set(chosen):
            if any(layer in chosen for layer in layers):
                partly_kept.append(name)
        elif any(loadable_format_for(layers, scheme.weights) for scheme in layout.schemes):
            writable[name] = layers
        else:
            without_a_format.append(name)

    notes = [
        *_notes_on_unloadable_layers(layout, [layer for layer in chosen if layer not in layout.stored_matrices]),
        *_notes_on_unwritable_groups(partly_kept, without_a_format),
    ]
    if not writable:
        refusal = [f"No layer of {label} can be written quantised.", *notes, "`trace` shows the harm."]
        raise NumstabError(" ".join(refusal))
    return writable, [*notes, *_notes_on_writable_groups(layout, writable)]


def _notes_on_unloadable_layers(layout: CheckpointLayout, layers: list[Layer]) -> Iterator[str]:
    tied = [layer for layer in layers if layer.weight in layout.tied]
    if tied:
        yield f"Layers with tied weights stay unquantised, such as {tied[0].name}."
    untied = [layer for layer in layers if layer.weight not in layout.tied]
    if untied:
        classes = listed(sorted({layer.module_class for layer in untied}))
        yield (
            f"transformers cannot load {classes} quantised, which leaves {counted(len(untied), 'layer')} "
            f"unquantised, such as {untied[0].name}."
        )


def _notes_on_unwritable_groups(partly_kept: list[str], without_a_format: list[str]) -> Iterator[str]:
    if partly_kept:
        yield f"Runtimes need one format for all of {partly_kept[0]}, so keeping one part keeps them all."
    if EXPERTS in without_a_format:
        yield f"The experts stay unquantised. {EXPERT_FORMATS_NOTE}"
    indivisible = [name for name in without_a_format if name != EXPERTS]
    if indivisible:
        yield f"Layers that no format's block size divides stay unquantised, such as {indivisible[0]}."


def _notes_on_writable_groups(layout: CheckpointLayout, groups: dict[str, list[Layer]]) -> Iterator[str]:
    layers = [layer for group in groups.values() for layer in group]
    share = layout.unquantised_share(layers)
    if share >= _NOTED_UNQUANTISED_SHARE:
        yield f"In all, {share:.0%} of the weights of linear layers, convolutions and experts stay unquantised."
    if ALL_LAYERS_GROUP in groups:
        yield ONE_FORMAT_NOTE
    yield from refitted_notes((layer, scheme.weights) for layer in layers for scheme in layout.schemes)
    if layout.dtype != layout.origin.dtype:
        yield "fp4 is among the formats, and loads only in bf16, so all that is not quantised is stored in bf16."
    if any(scheme.activations for scheme in layout.schemes) and EXPERTS in groups:
        yield "transformers does not round the inputs of experts, so only their weights are quantised."
    for_vllm = [
        (layer, scheme)
        for group in groups.values()
        for scheme in layout.schemes
        if loadable_format_for(group, scheme.weights)
        for layer in group
    ]
    yield from vllm_notes(for_vllm, layout.unquantised_experts(layers))
