"""A trace's steps and gradients as rows of a Run's table."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from numstab_core.backends.torch.interception.backward import Gradient
from numstab_core.execution.blame import Blame
from numstab_core.execution.records import OpRecord
from numstab_core.models.tracing.gradient_findings import site_of
from numstab_core.numerics.formats import Format
from numstab_core.numerics.measures import (
    bit_measures,
    difference_measures,
    headroom_bits,
    plain_rounding_db,
    sqnr_db,
    value_measures,
)
from numstab_core.numerics.summary import Squares
from numstab_core.results.sites import Site


def unique_names(sites: Iterable[Site], suffix: str = "") -> list[str]:
    """`module.op`, then `module.op#2` and so on."""
    seen: Counter[str] = Counter()
    names = []
    for site in sites:
        name = f"{site.module}.{site.op}" if site.module else site.op
        seen[name] += 1
        names.append(name + (f"#{seen[name]}" if seen[name] > 1 else "") + suffix)
    return names


def step_row(step: OpRecord, blame: Blame, reference: Format, differentiable: bool) -> dict[str, Any]:
    own, site = step.own, step.key.site
    row = value_measures(step.values) | difference_measures(step.accumulated, reference, step.format)
    row |= bit_measures(step.sqnr_db, reference, plain_rounding_db(step.format))
    bits_in = bit_measures(step.sqnr_in_db, reference, plain_rounding_db(step.format))["bits"]
    peak = own.peak if step.sensitive or not differentiable else 0.0  # nothing of it reaches the output
    own_sqnr = sqnr_db(Squares(own.signal), Squares(own.noise))
    return row | {
        **site._asdict(),
        "op_type": step.op_type,
        "role": "activation",
        "dtype": step.format.name,
        "shape": step.shape,
        "overflow": own.overflow + own.hidden_overflow if step in blame.overflows else 0,
        "underflow": own.underflow,
        "is_mask": bool(row["inf"]) and not step.accumulated.mismatched and step not in blame.overflows,
        "peak": peak,
        "headroom_bits": headroom_bits(peak, step.format),
        "bits_in": bits_in,
        "bits_dropped": math.nan if math.isnan(row["bits"] + bits_in) else max(bits_in - row["bits"], 0.0),
        "excess_bits": bit_measures(own_sqnr, reference, plain_rounding_db(step.format))["excess_bits"],
        "share": blame.shares.get(step, 0.0),
        "share_basis": "measured" if step in blame.measured else "estimated",
    }


def gradient_row(gradient: Gradient, op_type: str, reference: Format) -> dict[str, Any]:
    peak = gradient.reference.peak
    return (
        value_measures(gradient.values)
        | difference_measures(gradient.accumulated, reference, gradient.format)
        | site_of(gradient)._asdict()
        | {"op_type": op_type, "role": "gradient", "dtype": gradient.format.name, "shape": gradient.shape}
        | {"peak": peak, "headroom_bits": headroom_bits(peak, gradient.format), "share": 0.0}
    )
