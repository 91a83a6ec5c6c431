"""What `backward=True` adds to a trace: the gradients' rows and findings, and the loss scales that suit them."""

import math
from collections.abc import Sequence
from typing import Any

from numstab_core.backends.torch.interception import backward as backward_pass
from numstab_core.backends.torch.interception.experiments import Rounding
from numstab_core.backends.torch.interception.intercept import Interceptor
from numstab_core.backends.torch.precision.emulation import LowPrecision
from numstab_core.backends.torch.workload import Subject
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.execution.bisection import tipping_step
from numstab_core.execution.records import OpRecord
from numstab_core.models.tracing.findings import Explainer
from numstab_core.models.tracing.gradient_findings import gradient_findings, overall, site_of
from numstab_core.models.tracing.table import gradient_row
from numstab_core.numerics.formats import Format
from numstab_core.numerics.measures import difference_measures, value_measures
from numstab_core.results.verdicts import Finding
from numstab_core.rules.training.loss_scale import scale_window
from numstab_core.tensors.scanning import loss_scale


def trace_gradients(
    wide: Subject, low: Subject, explainer: Explainer, precision: Format, forward_finite: bool, overflow: str | None
) -> tuple[list[dict[str, Any]], list[Finding], dict[str, Any]]:
    """Rows, findings and details. `overflow` is the module in which the forward pass first overflows, if it does."""
    recipe = explainer.recipe
    try:
        expected = backward_pass.gradients_of(wide, recipe, Interceptor())
    except Exception as error:
        raise NumstabError(f"The backward pass fails at full precision: {one_line(error)}") from error
    try:
        gradients = list(
            backward_pass.compare_gradients(expected, backward_pass.gradients_of(low, recipe, LowPrecision(recipe)))
        )
    except Exception as error:
        return [], [explainer.backward_exception(error)], {"gradients": {"sqnr_db": math.nan}}

    def find_trigger(target: backward_pass.Target) -> OpRecord | None:
        def fails(chosen: Sequence[OpRecord]) -> bool:
            gradient = backward_pass.gradients_of(wide, recipe, Rounding(recipe, chosen)).get(target)
            return gradient is not None and not bool(gradient.isfinite().all())

        return tipping_step([step for step in explainer.steps if step.inexact], fails)

    step_names = {step.key: name for step, name in explainer.names.items()}
    names = [
        f"{g.target if isinstance(g.target, str) else step_names.get(g.target, g.target.site.op)}.grad"
        for g in gradients
    ]
    types: dict[Any, str] = {step.key.site.module: step.op_type for step in explainer.steps}
    types |= {step.key: step.op_type for step in explainer.steps}
    rows = [
        gradient_row(gradient, types.get(gradient.target) or types.get(site_of(gradient).module, "other"), precision)
        | {"name": name}
        for gradient, name in zip(gradients, names, strict=True)
    ]
    findings = list(gradient_findings(gradients, names, explainer, find_trigger)) if forward_finite else []
    # What autocast keeps in fp32 can neither overflow nor vanish.
    narrow = (
        value_measures(g.reference) | {"shape": g.shape}
        for g in gradients
        if g.format == recipe.format
        or (isinstance(g.target, str) and types.get(site_of(g).module) in ("matmul", "conv"))
    )
    swept = loss_scale.sweep(narrow, recipe.format)
    scales = scale_window(swept, recipe.format, overflow).as_dict() | {
        "forward_overflow": overflow,
        "sweep": swept.to_dict("list"),
    }
    sqnr = difference_measures(overall(gradients), precision, recipe.format)["sqnr_db"]
    return rows, findings, {"gradients": {"sqnr_db": sqnr}, "loss_scale": scales}
