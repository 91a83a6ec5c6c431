"""Puts the blame into words: what kind of failure it is, with the numbers, and what to do."""

import math
import re
from collections.abc import Iterator

from torch import nn

from numstab_core.backends.torch.interception.intercept import HALVES, Interceptor
from numstab_core.backends.torch.precision.emulation import Recipe
from numstab_core.backends.torch.tree import is_real
from numstab_core.backends.torch.workload import Subject
from numstab_core.base.errors import one_line
from numstab_core.base.phrases import counted
from numstab_core.execution import op_names
from numstab_core.execution.blame import Blame, by_site
from numstab_core.execution.records import OpRecord
from numstab_core.numerics.casting import cast
from numstab_core.numerics.formats import Format
from numstab_core.numerics.measures import DB_PER_BIT, headroom_bits
from numstab_core.results.sites import Site
from numstab_core.results.verdicts import Finding

_NOTABLE_SHARE, _DOMINANT_SHARE = 0.2, 0.5
_CANCELLED_BITS = 3
_CANCELLATION_REACH = 3  # ops between a rounding and the subtraction that exposes it


def where(site: Site) -> str:
    return f"{site.op} in {site.module or 'the model itself'}" + (f" ({site.line})" if site.line else "")


def _large(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.4g}"


class Explainer:
    def __init__(self, recipe: Recipe, steps: list[OpRecord], names: dict[OpRecord, str]) -> None:
        self.recipe, self.format, self.steps, self.names = recipe, recipe.format, steps, names

    def finding(self, step: OpRecord, kind: str, severity: str, message: str, advice: str) -> Finding:
        site = step.key.site
        return Finding(
            kind, severity, f"{where(site)} {message}", advice, self.names[step], site.module, site.op, self.format.name
        )

    def _keep_wide(self, site: Site) -> str:
        subject = site.module or "this op"
        if self.recipe.name == "autocast":
            return f"Run {subject} under torch.autocast(enabled=False), on fp32 inputs"
        return f"Keep {subject} in fp32"

    def overflows(self, harmful: list[OpRecord]) -> Iterator[Finding]:
        limit = f"{self.format.name}'s largest value, {self.format.largest:.6g}"
        other = ", or use bf16" if self.format.name == "fp16" else ""
        for site, steps in by_site(harmful).items():
            step = steps[0]
            own, peak = step.own, max(each.own.peak for each in steps)
            reach = f"reaches {_large(peak)}, past" if peak > self.format.largest else "goes past"
            advice = (
                f"{self._keep_wide(site)}, and whatever its result is added to. Or scale it down by a power "
                f"of two{other}."
            )
            if not own.overflow and not own.hidden_overflow:
                message = (
                    f"gives {counted(own.broken, 'value')} that should fit, but a weight, an input or a step inside "
                    f"it is past {limit}."
                )
            elif own.overflow:
                message = f"{reach} {limit}. Overflowing values: {own.overflow:,} of {math.prod(step.shape):,}."
            else:
                message = f"{reach} {limit}, in the reference. It will overflow once the failure before it is fixed."
            if (
                step.values.negative_inf
                and not step.values.positive_inf
                and site.op in op_names.SUMS
                and self._adds_mask(step)
            ):
                advice = (
                    "A row that is masked throughout becomes all -inf. Mask with masked_fill, or with half "
                    "of finfo.min."
                )
            yield self.finding(step, "overflow", "unsafe", message, advice)

    def _adds_mask(self, step: OpRecord) -> bool:
        return any(each.values.max <= 0 and each.values.min < -self.format.largest / 2 for each in step.inputs)

    def headroom(self, min_bits: float) -> Iterator[Finding]:
        weighed = any(step.sensitive for step in self.steps)
        near = [
            step
            for step in self.steps
            if step.format == self.format
            and (step.sensitive or not weighed)
            and not step.own.overflow  # which was found harmless
            and step.own.peak <= self.format.largest
            and headroom_bits(step.own.peak, self.format) <= min_bits
        ]
        for site, steps in by_site(near).items():
            step = max(steps, key=lambda each: each.own.peak)
            message = (
                f"reaches {_large(step.own.peak)}, or {step.own.peak / self.format.largest:.0%} of "
                f"{self.format.name}'s largest value."
            )
            advice = f"Other inputs may overflow here. {self._keep_wide(site)}, or scale it down by a power of two."
            yield self.finding(step, "headroom", "risky", message, advice)

    def culprits(self, blame: Blame, severity: str) -> Iterator[Finding]:
        """The ops with most of the error. In a safe run, only one that has most of it alone."""
        sites = by_site(list(blame.shares))
        shares = {site: sum(blame.shares[step] for step in steps) for site, steps in sites.items()}
        for rank, site in enumerate(sorted(shares, key=lambda site: -shares[site])):
            if shares[site] < (_DOMINANT_SHARE if severity == "info" else _NOTABLE_SHARE if rank else 0):
                return
            step = max(sites[site], key=lambda each: blame.shares[each])
            basis = "measured" if step in blame.measured else "estimated"
            times = f", over {len(sites[site]):,} executions" if len(sites[site]) > 1 else ""
            spread = " No one op dominates, so a fix must cover several." if shares[site] < _NOTABLE_SHARE else ""
            yield self.cause(
                step, severity, f"It makes {shares[site]:.0%} of the output's error ({basis}{times}).{spread}"
            )

    def cause(self, step: OpRecord, severity: str, effect: str) -> Finding:
        kind, message, advice = self._diagnose(step)
        return self.finding(step, kind, severity, f"{message} {effect}", advice)

    def _diagnose(self, step: OpRecord) -> tuple[str, str, str]:
        format, own, values, keep = self.format, step.own, step.values, self._keep_wide(step.key.site)
        peak = own.peak or values.peak
        spacing = math.ldexp(1, math.frexp(peak)[1] - format.precision) if peak > 0 else format.smallest
        if lost := _lost_constant(step, format):
            message = f"uses the constant {lost[0]:.9g}, which {format.name} turns into {lost[1]:g}."
            return "constant", message, f"Take the constant from torch.finfo of the dtype in use. {keep} otherwise."
        if step.from_integers and peak > 2**format.precision:
            message = (
                f"turns whole numbers up to {peak:,.0f} into {format.name}, where they lie {spacing:g} apart, so "
                "neighbours collide."
            )
            return "collision", message, "Keep positions and what is computed from them in fp32, and cast the result."
        if own.underflow_harm > own.harm / 2 or (own.underflow and not own.harm):
            message = (
                f"gives values below {format.name}'s smallest normal, {format.smallest_normal:.3g}, and loses "
                f"{counted(own.underflow, 'value')} to zero."
            )
            if step.key.site.op == "softmax":
                return "underflow", message, f"If a logarithm follows, use log_softmax. {keep} otherwise."
            return "underflow", message, f"{keep}, with the ops that use its result. Or scale it up by a power of two."
        if step.absorbed > 0.4:
            message = (
                f"adds terms too small to change values near {peak:.4g}, which lie {spacing:.3g} apart in "
                f"{format.name}: {step.absorbed:.0%} of the rounded sums stall."
            )
            return "absorption", message, "Keep the running total in fp32, or use a compensated (Kahan) sum."
        if exposing := self._cancelling(step):
            by = "here" if exposing is step else f"in {where(exposing.key.site)}"
            message = (
                f"works on rounded values that nearly cancel {by}, which leaves "
                f"{max(exposing.sqnr_db, 0) / DB_PER_BIT:.1f} correct bits."
            )
            return "cancellation", message, f"{keep}, up to the subtraction. Or subtract first, as in (x - mean)**2."
        what = "its weights or inputs, and results" if any(step.rounded_operands) else "results"
        message = f"rounds {what} as large as {peak:.4g}, which lie {spacing:.3g} apart in {format.name}."
        spread = values.deviation.root_mean(max(values.finite, 1))
        if abs(values.mean) > 2 * spread > 0:
            offset = f"Its values sit near {values.mean:.3g}, so removing that offset would help too."
            return "rounding", message, f"{keep}. {offset}"
        return (
            "rounding",
            message,
            f"{keep}" + (", or use fp16, which has three more bits." if format.name == "bf16" else "."),
        )

    def _cancelling(self, step: OpRecord) -> OpRecord | None:
        """The sum or norm, this step or one soon after it, in which many correct bits vanish."""
        distance = {step: 0}
        for later in self.steps[self.steps.index(step) :]:
            if later is not step:
                nearest = min((distance.get(each, math.inf) for each in later.inputs), default=math.inf)
                if nearest >= _CANCELLATION_REACH:
                    continue
                distance[later] = int(nearest) + 1
            sums = later.key.site.op in op_names.SUMS or later.op_type in ("norm", "reduction")
            bits_in = min(later.sqnr_in_db / DB_PER_BIT, self.format.precision + 1)
            if sums and bits_in - later.sqnr_db / DB_PER_BIT > _CANCELLED_BITS:
                return later
        return None

    def backward_exception(self, error: Exception) -> Finding:
        message = f"The backward pass raises {one_line(error).rstrip('.')}."
        advice = "Look for a hand-written backward that assumes fp32."
        return Finding("exception", "unsafe", message, advice, format=self.format.name)

    def stored_overflows(self, before: Subject, after: Subject) -> Iterator[Finding]:
        """Weights that the cast, or buffers that the run, left infinite. These inputs need not have exposed them."""
        originals = dict(before.model.named_parameters()) | dict(before.model.named_buffers())
        for name, tensor in (*after.model.named_parameters(), *after.model.named_buffers()):
            if not is_real(tensor) or not tensor.numel() or tensor.dtype not in HALVES or name not in originals:
                continue
            low, high = tensor.detach().aminmax()
            # A buffer that overflows downwards is a mask.
            infinite = high.isinf() or (low.isinf() and isinstance(tensor, nn.Parameter))
            if infinite and originals[name].isfinite().all():
                module, _, leaf = name.rpartition(".")
                message = (
                    f"{name} goes past {self.format.name}'s largest value, {self.format.largest:.6g}, and is infinite."
                )
                advice = f"Keep {module or 'it'} in fp32, or scale it down."
                yield Finding("overflow", "unsafe", message, advice, name, module, leaf, self.format.name)

    def exception(self, error: Exception, interceptor: Interceptor) -> Finding:
        call = interceptor.failed[0] if interceptor.failed and interceptor.failed[1] is error else None
        site = call.key.site if call else Site(interceptor.failed_module or "", "forward", "")
        kind, advice = "exception", f"{self._keep_wide(site)}, or cast its operands to one dtype."
        if re.search("converted to type .* without overflow", str(error)):
            kind = "constant"
            advice = "Take the constant from torch.finfo of the dtype in use, such as finfo(x.dtype).min."
        elif "not implemented for" in str(error):
            advice = f"torch has no such kernel on this device; another may have one. {self._keep_wide(site)}."
        numbers = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, float)] if call else []
        constant = (
            f" The constant {numbers[0]:g} does not fit {self.format.name}." if kind == "constant" and numbers else ""
        )
        message = f"{where(site)} raises {one_line(error).rstrip('.')}.{constant}"
        return Finding(kind, "unsafe", message, advice, "", site.module, site.op, self.format.name)


def _lost_constant(step: OpRecord, format: Format) -> tuple[float, float] | None:
    """A guard such as 1e-12 or 1 - 1e-6 that the format turns into the very value it should keep away."""
    if step.key.site.op not in op_names.CLAMPS | op_names.SUMS | {
        "where",
        "masked_fill",
        "full",
        "full_like",
        "tensor",
    }:
        return None
    for constant in step.constants:
        if (rounded := float(cast(constant, format.name))) != constant and abs(rounded) in (0, 1):
            return constant, rounded
    return None
