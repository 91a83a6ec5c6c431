"""Findings for a trace's backward pass."""

from collections.abc import Callable, Iterator

from numstab_core.backends.torch.interception.backward import Gradient, Target
from numstab_core.execution.records import OpKey, OpRecord
from numstab_core.models.tracing.findings import Explainer, where
from numstab_core.numerics.difference import Difference
from numstab_core.numerics.measures import sqnr_db
from numstab_core.results.sites import Site
from numstab_core.results.verdicts import Finding

# ReLU's kinks alone hold a healthy bf16 gradient near 25 dB, so the bar is lower than the output's.
_RISKY_SQNR_DB = 10.0


def site_of(gradient: Gradient) -> Site:
    if isinstance(gradient.target, OpKey):
        return gradient.target.site
    module, _, name = gradient.target.rpartition(".")
    return Site(module, name, "")


def overall(gradients: list[Gradient]) -> Difference:
    """Over the parameters and inputs."""
    return sum((gradient.accumulated for gradient in gradients if isinstance(gradient.target, str)), Difference())


def _sqnr_db(found: Difference) -> float:
    return sqnr_db(found.signal, found.noise)


def _is_finite(gradient: Gradient, of_reference: bool = False) -> bool:
    values = gradient.reference if of_reference else gradient.values
    return not (values.nan or values.positive_inf or values.negative_inf)


def gradient_findings(
    gradients: list[Gradient], names: list[str], explainer: Explainer, find_trigger: Callable[[Target], OpRecord | None]
) -> Iterator[Finding]:
    format = explainer.format

    def finding(index: int, site: Site, kind: str, severity: str, message: str, advice: str) -> Finding:
        return Finding(kind, severity, message, advice, names[index], site.module, site.op, format.name)

    def first_bad(of_reference: bool) -> tuple[int, Site]:
        """The first gradient that is not finite, and the op whose backward step made it."""
        index = next(i for i, gradient in enumerate(gradients) if not _is_finite(gradient, of_reference))
        users = [step for step in explainer.steps if any(each.key == gradients[index].target for each in step.inputs)]
        ops = [gradient for gradient in gradients[:index] if isinstance(gradient.target, OpKey)]
        return index, users[-1].key.site if users else site_of((ops or gradients)[-1 if ops else index])

    leaves = [gradient for gradient in gradients if isinstance(gradient.target, str)]
    # One matrix can lose its gradient while the others hide it. A bias's may rightly be rounding noise.
    starved = [g.accumulated for g in leaves if len(g.shape) > 1 and g.reference.peak < format.smallest_normal]
    if not all(_is_finite(gradient, of_reference=True) for gradient in leaves):
        index, site = first_bad(of_reference=True)
        message = f"The backward step of {where(site)} gives a gradient that is not finite, at full precision too."
        yield finding(
            index,
            site,
            "nan",
            "unsafe",
            message,
            "No format can help. Keep the op's input inside its domain, also in a branch that is not taken.",
        )
    elif not all(map(_is_finite, leaves)):
        index, site = first_bad(of_reference=False)
        if (peak := gradients[index].reference.peak) > format.largest:
            message = (
                f"The gradient of {where(site_of(gradients[index]))} reaches {peak:,.6g}, past {format.name}'s "
                "largest value."
            )
            yield finding(
                index, site_of(gradients[index]), "overflow", "unsafe", message, "Scale the loss down, or use bf16."
            )
        elif trigger := find_trigger(gradients[index].target):
            yield explainer.cause(
                trigger, "unsafe", f"That alone makes the gradient NaN or infinite, in {where(site)}."
            )
        else:
            message = f"The backward step of {where(site)} gives a gradient that is not finite."
            yield finding(index, site, "nan", "unsafe", message, f"Keep {site.module or 'this op'} in fp32.")
    elif (found := min(map(_sqnr_db, (overall(gradients), *starved)))) < _RISKY_SQNR_DB:
        noisy = (i for i, g in enumerate(gradients) if _sqnr_db(g.accumulated) < _RISKY_SQNR_DB)
        gradient = gradients[index := next(noisy)]
        small = gradient.reference.peak < 16 * format.smallest_normal
        message = (
            f"Gradients have an SQNR as low as {found:.1f} dB. It is first that low at {where(site_of(gradient))}, "
            f"where they peak at {gradient.reference.peak:.3g}."
        )
        advice = "Scale the loss up, or use bf16." if small else "Keep the ops that follow it in fp32."
        yield finding(index, site_of(gradient), "underflow" if small else "rounding", "risky", message, advice)
