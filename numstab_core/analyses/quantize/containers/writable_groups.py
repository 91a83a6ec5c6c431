"""Which layers `quantize` may choose formats for, and what it has to say of the others before it starts."""

from collections.abc import Iterator

from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.engine.quantising.quantised_layers import Layer, quantised_names, refitted_notes
from numstab_core.exporters.compressed_tensors.checkpoint_layout import (
    ALL_LAYERS_GROUP,
    EXPERTS,
    CheckpointLayout,
)
from numstab_core.exporters.compressed_tensors.vllm_limits import LEFT_FOR_VLLM, vllm_needs_unquantised, vllm_notes
from numstab_core.files.writers.notes import note_sentences

_NOTED_UNQUANTISED_SHARE = 0.01  # of the weights; less is not worth a note
EXPERT_FORMATS_NOTE = "All experts must share one format: fp8_e4m3:channel, or int4 or int8 without :asym."
ONE_FORMAT_NOTE = "transformers must unpack this kind of model as it loads, so all layers get one format."


def writable_groups(
    layout: CheckpointLayout, settings: QuantizeSettings, label: str
) -> tuple[dict[str, list[Layer]], list[str]]:
    """Return the groups of layers that can be written in one of the formats, and notes on those that cannot.

    Raises NumstabError if there is no such group. `label` names the model in that message.
    """
    usually = {
        layer.weight: layer.part.is_usually_quantised and not vllm_needs_unquantised(layer) for layer in layout.layers
    }
    chosen_weights = quantised_names(usually, settings.keep)
    chosen = [layer for layer in layout.layers if layer.weight in chosen_weights]
    left_for_vllm = [layer.name for layer in layout.layers if vllm_needs_unquantised(layer) and layer not in chosen]
    if layout.unpacks_as_it_loads and any(scheme.activations for scheme in layout.schemes):
        raise NumstabError(
            f"{ONE_FORMAT_NOTE} It would not round their activations, so give formats for weights alone."
        )

    # A layer that the user keeps stays in its group, and holds that back, unless the group is the whole model.
    loadable = [layer for layer in layout.stored_matrices if layer in chosen or not layout.unpacks_as_it_loads]
    writable = {}
    partly_kept = []
    without_a_format = []
    unpackable = []
    for name, layers in layout.groups(loadable).items():
        if not set(layers) <= set(chosen):
            if any(layer in chosen for layer in layers):
                partly_kept.append(name)
        elif any(layout.loadable_format(layers, scheme) for scheme in layout.schemes):
            writable[name] = layers
        elif all(layout.cannot_pack(layers, scheme) for scheme in layout.schemes):
            unpackable += layers
        else:
            without_a_format.append(name)

    notes = [
        *_notes_on_unloadable_layers(layout, [layer for layer in chosen if layer not in layout.stored_matrices]),
        *_notes_on_unwritable_groups(partly_kept, without_a_format, unpackable),
        *note_sentences({LEFT_FOR_VLLM: left_for_vllm}),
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


def _notes_on_unwritable_groups(
    partly_kept: list[str], without_a_format: list[str], unpackable: list[Layer]
) -> Iterator[str]:
    if partly_kept:
        yield f"Runtimes need one format for all of {partly_kept[0]}, so keeping one part keeps them all."
    if EXPERTS in without_a_format:
        yield f"The experts stay unquantised. {EXPERT_FORMATS_NOTE}"
    if unpackable:
        yield (
            f"transformers cannot load this model's tower in these formats, which leaves "
            f"{counted(len(unpackable), 'layer')} unquantised, such as {unpackable[0].name}."
        )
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
        if layout.loadable_format(group, scheme)
        for layer in group
    ]
    yield from vllm_notes(for_vllm, layout.unquantised_experts(layers))
