"""The three kinds of fix as Precisions, and how each is described. A fixed model casts its own inputs."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from numstab_core.analyses.plan.saved_plan import FixKind
from numstab_core.base.phrases import counted, listed
from numstab_core.engine.precision import Precision, Rescale, SiteFormats
from numstab_core.numerics.formats import FP32
from numstab_core.results.wording import module_text


@dataclass(frozen=True)
class Fp32BlockList:
    """What a fix takes out of the format, by the modules' names."""

    kept: frozenset[str] = frozenset()  # whole
    inputs: frozenset[str] = frozenset()  # the main one; for the model itself, all
    own_ops: frozenset[str] = frozenset()

    @property
    def modules(self) -> frozenset[str]:
        return self.kept | self.inputs | self.own_ops


def casting(format: str) -> Precision:
    return Precision(format, SiteFormats(weights=format, sums=FP32.name), {"": SiteFormats(inputs=format)})


def rescaling(format: str, rescale: Rescale) -> Precision:
    return replace(casting(format), rescale=rescale)


def keeping_wide(
    format: str,
    order: Iterable[str],
    kept: Collection[str],
    narrowed: Collection[str],
    widened: Collection[str],
    own_ops: Collection[str] = (),
) -> Precision:
    """The `kept` modules are in fp32, and the `narrowed` among them cast their result back.

    The `widened` get their main input in fp32, or for the model itself all inputs. `order` has every module's name.
    """
    modules = {"": SiteFormats(inputs=FP32.name if "" in widened else format)}
    for name in order:
        result = format if name in narrowed else None
        if name in own_ops:
            modules[name] = SiteFormats(inputs=FP32.name, result=result, own_ops=FP32.name)
        elif name in kept:
            modules[name] = SiteFormats(FP32.name, FP32.name, result=result)
        elif name and name in widened:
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
        summary += "" if rescale.survives_saving else " The result cannot be saved, so apply it after each load."
        return FixKind.RESCALE, summary, writers | set(rescale.readers)
    wide = {name for name, formats in precision.modules.items() if FP32.name in (formats.inputs, formats.main_input)}
    if not wide:
        return FixKind.CAST, f"Cast it to {format} as it is.", wide
    kept = sorted(name for name in wide if precision.modules[name].weights)
    parts = list(map(module_text, kept)) if len(kept) <= 2 else [counted(len(kept), "module")]
    if own := sorted(module_text(name) for name in wide if precision.modules[name].own_ops):
        parts = [*parts, f"the ops between the layers of {counted(len(own), 'module') if own[1:] else own[0]}"]
    if widened := len(wide) - len(kept) - len(own):
        parts = [*parts, f"the input{'s' * (widened > 1)} of {counted(widened, 'block')}"]
    return FixKind.KEEP, f"Run it in {format}, with {listed(parts)} in fp32.", wide
