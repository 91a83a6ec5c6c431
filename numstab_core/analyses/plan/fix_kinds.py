"""Builds and describes the three kinds of fix: a plain cast, a rescale, and keeping some modules in fp32."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from numstab_core.analyses.plan.saved_plan import FixKind
from numstab_core.base.phrases import counted, listed
from numstab_core.engine.precision import Precision, SiteFormats
from numstab_core.numerics.formats import FP32
from numstab_core.results.wording import module_text


@dataclass(frozen=True)
class Fp32BlockList:
    """The modules that a fix leaves in fp32, wholly or in part, by their names."""

    kept: frozenset[str] = frozenset()  # with their weights and all their ops
    inputs: frozenset[str] = frozenset()  # only their main input; for the model itself, all its inputs
    own_ops: frozenset[str] = frozenset()  # only the ops of their own forward, between their layers

    @property
    def modules(self) -> frozenset[str]:
        return self.kept | self.inputs | self.own_ops


def cast_fix(format: str) -> Precision:
    """The fix that casts the whole model. Like every fixed model, it then casts its own inputs."""
    return Precision(
        format, model=SiteFormats(weights=format, sums=FP32.name), modules={"": SiteFormats(inputs=format)}
    )


def keep_in_fp32_fix(
    plain_cast: Precision,
    order: Iterable[str],
    kept: Collection[str],
    narrowed: Collection[str],
    widened: Collection[str],
    own_ops: Collection[str] = (),
) -> Precision:
    """The fix that casts the model, but leaves some modules in fp32.

    The `kept` modules are wholly in fp32, and those in `own_ops` do the ops of their own forward in it. The `narrowed`
    among both cast their result back. The `widened` get their main input in fp32, or for the model itself all inputs.
    `order` has every module's name.
    """
    format = plain_cast.format
    modules = {"": SiteFormats(inputs=FP32.name if "" in widened else format)}
    for name in order:
        result = format if name in narrowed else None
        if name in own_ops:
            modules[name] = SiteFormats(inputs=FP32.name, result=result, own_ops=FP32.name)
        elif name in kept:
            modules[name] = SiteFormats(weights=FP32.name, inputs=FP32.name, result=result)
        elif name and name in widened:
            modules[name] = SiteFormats(main_input=FP32.name)
    return replace(plain_cast, modules=modules)


def describe_fix(precision: Precision) -> tuple[FixKind, str, set[str]]:
    """Return a fix's kind, its summary for the user, and the modules that it changes."""
    format = precision.format
    rescale = precision.rescale
    if rescale:
        writers = {*rescale.writers, *rescale.tied_writers}
        summary = (
            f"Divide the results of {counted(len(writers), 'layer')} by {2**rescale.power}, and run it all in {format}."
        )
        if not rescale.survives_saving:
            summary += " The result cannot be saved, so apply it after each load."
        return FixKind.RESCALE, summary, writers | set(rescale.readers)
    in_fp32 = {
        name: formats
        for name, formats in precision.modules.items()
        if FP32.name in (formats.inputs, formats.main_input)
    }
    if not in_fp32:
        return FixKind.CAST, f"Cast it to {format} as it is.", set()
    summary = f"Run it in {format}, with {_fp32_parts_text(in_fp32)} in fp32."
    if precision.needs_fp32_inputs:
        summary += " Any floating-point inputs must stay in fp32, and it raises on 16-bit ones."
    return FixKind.KEEP, summary, set(in_fp32)


def _fp32_parts_text(modules: dict[str, SiteFormats]) -> str:
    """List what stays in fp32: whole modules, the ops between layers, and inputs."""
    kept = sorted(name for name, formats in modules.items() if formats.weights)
    with_own_ops = [name for name, formats in modules.items() if formats.own_ops]
    widened = [name for name in modules if name not in (*kept, *with_own_ops)]

    parts = list(map(module_text, kept)) if len(kept) <= 2 else [counted(len(kept), "module")]
    if with_own_ops:
        owners = counted(len(with_own_ops), "module") if len(with_own_ops) > 1 else module_text(with_own_ops[0])
        parts.append(f"the ops between the layers of {owners}")
    if len(widened) == 1:
        parts.append(f"the input of {module_text(widened[0])}")
    elif widened:
        parts.append(f"the inputs of {counted(len(widened), 'block')}")
    return listed(parts)
