"""Which layers `quantize` may choose formats for, and what it has to say of the others before it starts."""

from collections.abc import Iterator

from numstab_core.analyses.quantize.quantize_options import Settings
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.engine.quantised_layers import Layer, chosen_layers, refitted_notes
from numstab_core.exporters.compressed_tensors.checkpoint_layout import ALL, EXPERTS, CheckpointLayout, format_for

EXPERTS_TAKE = "All experts must share one format: fp8_e4m3:channel, or int4 or int8 without :asym."
ONE_FOR_ALL = "transformers must unpack this kind of model as it loads, so all layers get one format."


def writable_groups(
    contents: CheckpointLayout, settings: Settings, label: str
) -> tuple[dict[str, list[Layer]], list[str]]:
    """The groups that can be written in one of the formats, and a sentence on each kind of layer that cannot."""
    chosen, formats = chosen_layers(contents.layers, settings.keep), [scheme.weights for scheme in contents.schemes]
    if contents.unpacks_as_it_loads and any(scheme.activations for scheme in contents.schemes):
        raise NumstabError(f"{ONE_FOR_ALL} It would not round their activations, so give formats for weights alone.")
    notes = list(_of_the_unloadable(contents, [layer for layer in chosen if layer not in contents.pieces]))
    loadable = [layer for layer in contents.pieces if layer in chosen or not contents.unpacks_as_it_loads]
    groups, partly, unfit = {}, list[str](), list[str]()
    for name, layers in contents.groups(loadable).items():
        if not set(layers) <= set(chosen):
            partly += [name] * any(layer in chosen for layer in layers)
        elif any(format_for(layers, format) for format in formats):
            groups[name] = layers
        else:
            unfit.append(name)
    if partly:
        notes.append(f"Runtimes need one format for all of {partly[0]}, so keeping one part keeps them all.")
    if EXPERTS in unfit:
        notes.append(f"The experts stay unquantised. {EXPERTS_TAKE}")
    if others := [name for name in unfit if name != EXPERTS]:
        notes.append(f"Layers that no format's block size divides stay unquantised, such as {others[0]}.")
    if not groups:
        raise NumstabError(
            " ".join([f"No layer of {label} can be written quantised.", *notes, "`trace` shows the harm."])
        )
    return groups, notes + list(_of_the_rest(contents, groups))


def _of_the_unloadable(contents: CheckpointLayout, layers: list[Layer]) -> Iterator[str]:
    if shared := [layer.name for layer in layers if layer.weight in contents.tied]:
        yield f"Layers with tied weights stay unquantised, such as {shared[0]}."
    if others := [layer for layer in layers if layer.weight not in contents.tied]:
        classes = listed(sorted({layer.module_class for layer in others}))
        which = f"{counted(len(others), 'layer')} unquantised, such as {others[0].name}"
        yield f"transformers cannot load {classes} quantised, which leaves {which}."


def _of_the_rest(contents: CheckpointLayout, groups: dict[str, list[Layer]]) -> Iterator[str]:
    layers = [layer for group in groups.values() for layer in group]
    if (wide := contents.wide_share(layers)) >= 0.01:
        yield f"In all, {wide:.0%} of the weights of linear layers, convolutions and experts stay unquantised."
    if ALL in groups:
        yield ONE_FOR_ALL
    yield from refitted_notes((layer, scheme.weights) for layer in layers for scheme in contents.schemes)
    if contents.dtype != contents.origin.dtype:
        yield "fp4 is among the formats, and loads only in bf16, so all that is not quantised is stored in bf16."
    if any(scheme.activations for scheme in contents.schemes) and EXPERTS in groups:
        yield "transformers does not round the inputs of experts, so only their weights are quantised."
