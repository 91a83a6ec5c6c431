"""The three kinds of fix as Precisions, and how each is described. A fixed model casts its own inputs."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from numstab_core.base.phrases import counted
from numstab_core.execution.precision import Precision, Rescale, SiteFormats
from numstab_core.models.fixing.plan import FixKind
from numstab_core.numerics.formats import FP32


def casting(format: str) -> Precision:
    return Precision(format, SiteFormats(weights=format, sums=FP32.name), {"": SiteFormats(inputs=format)})


def rescaling(format: str, rescale: Rescale) -> Precision:
    return replace(casting(format), rescale=rescale)


def keeping_wide(
    format: str, order: Iterable[str], kept: Collection[str], narrowed: Collection[str], widened: Collection[str]
) -> Precision:
    """The `kept` modules are in fp32, and the `narrowed` among them cast their result back.

    The `widened` get their main input in fp32, or for the model itself all inputs. `order` has every module's name.
    """
    modules = {"": SiteFormats(inputs=FP32.name if "" in widened else format)}
    for name in filter(None, order):
        if name in kept:
            modules[name] = SiteFormats(FP32.name, FP32.name, result=format if name in narrowed else None)
        elif name in widened:
            modules[name] = SiteFormats(main_input=FP32.name)
    return replace(casting(format), modules=modules)


def describe(precision: Precision) -> tuple[FixKind, str, set[str]]:
    """Its kind, its summary, and the modules that it changes."""
    format = precision.format
    if rescale := precision.rescale:
        writers = {*rescale.writers, *rescale.tied_writers}
        summary = (
            f"Divide the results of {counted(len(writers), 'layer')} by {2**rescale.power}, and run it all in {format}."
        )
        return FixKind.RESCALE, summary, writers | set(rescale.readers)
    wide = {name for name, formats in precision.modules.items() if FP32.name in (formats.inputs, formats.main_input)}
    if not wide:
        return FixKind.CAST, f"Cast it to {format} as it is.", wide
    kept = sorted(name for name in wide if precision.modules[name].weights)
    parts = kept if len(kept) <= 2 else [counted(len(kept), "module")]
    if widened := len(wide) - len(kept):
        parts = [*parts, f"the input{'s' * (widened > 1)} of {counted(widened, 'block')}"]
    return FixKind.KEEP, f"Run it in {format}, with {' and '.join(parts)} in fp32.", wide
