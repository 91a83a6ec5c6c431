"""Puts each pair of modules before the rules, and makes its row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numstab_core.analyses.diff.module_faults import Fault
from numstab_core.backends.torch.pairing.activation_cache import CallKey
from numstab_core.backends.torch.pairing.activation_patching import ModulePair
from numstab_core.engine import op_names
from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.measures import difference_measures, headroom_bits, plain_rounding_db, value_measures
from numstab_core.results.details import Unmatched
from numstab_core.results.verdicts import Finding, verdict_of
from numstab_core.results.vocabulary import OpType, Role, Severity
from numstab_core.results.wording import module_text
from numstab_core.rules.ports import FLOOR_DB, PORT, PortedModule
from numstab_core.rules.rule import Location

_MOST_COSTLY = 3
MODEL = "the model itself"


@dataclass(frozen=True)
class ModuleMeasurements:
    """Each pair of modules, in the runs that it took to judge them."""

    wide: Mapping[CallKey, ModulePair] = field(default_factory=dict)
    faults: Mapping[CallKey, Fault] = field(default_factory=dict)
    as_it_is: Mapping[CallKey, ModulePair] = field(default_factory=dict)
    reference_as_narrow: Mapping[CallKey, ModulePair] = field(default_factory=dict)
    unmatched: list[Unmatched] = field(default_factory=list)


def name_of(key: CallKey) -> str:
    return (key[0] or MODEL) + f"#{key[1]}" * (key[1] > 1)


def judged(
    measured: ModuleMeasurements, format: Format, label: str, severity: Severity
) -> tuple[list[dict[str, Any]], list[Finding]]:
    """`format` is what the candidate computes in, and `label` what its verdict is filed under."""
    total = sum(pairing.harm for pairing in measured.as_it_is.values()) or math.nan
    costly = sorted(measured.as_it_is, key=lambda key: -measured.as_it_is[key].harm)[:_MOST_COSTLY]
    rows, findings = list[dict[str, Any]](), list[Finding]()
    for key, wide in measured.wide.items():
        fault, narrow, own = measured.faults.get(key), measured.as_it_is.get(key), measured.reference_as_narrow.get(key)
        share, name = narrow.harm / total if narrow else 0 / total, name_of(key)
        case = PortedModule(
            Location(name, key[0], fault.op if fault else "", label),
            module_text(name).replace(MODEL, "The model's own code").replace("module ", "Module ", 1)
            + f" (the candidate's {name_of(wide.theirs)})" * (wide.theirs != key),
            severity,
            fault.check.sqnr_db if fault else math.inf,
            fault.floor_db if fault else FLOOR_DB,
            narrow.worst.sqnr_db if narrow else None,
            own.worst.sqnr_db if own else None,
            min(plain_rounding_db(format), FLOOR_DB),
            share if key in costly else 0.0,
            " ".join(fault.about) if fault else "",
        )
        findings += (found := list(PORT.findings(case)))
        shown = wide if fault or narrow is None else narrow
        row = _row(shown, format if shown is narrow else FP32, fault)
        rows.append(
            row | {"name": name, "format": label, "position": len(rows), "verdict": verdict_of(found), "share": share}
        )
    shares = {row["name"]: row["share"] for row in rows}
    return rows, sorted(findings, key=lambda f: -shares[f.name] if f.kind == "quantisation" else -math.inf)


def _row(pairing: ModulePair, format: Format, fault: Fault | None) -> dict[str, Any]:
    module, check = pairing.ours, fault.check if fault else pairing.worst
    by_class = op_names.op_type("linear" if "Linear" in module.module_class else "", module.module_class)
    op_type = OpType.EMBEDDING if "Embedding" in module.module_class else by_class
    return (
        value_measures(pairing.values)
        | difference_measures(check.difference, FP32, format)
        | {
            "module": module.key[0],
            "op": "compare",
            "op_type": OpType.OTHER if op_type is OpType.ELEMENTWISE else op_type,
        }
        | {
            "role": Role.ACTIVATION,
            "dtype": format.name,
            "reference": FP32.name,
            "shape": tuple(module.results[0].shape),
        }
        | {"headroom_bits": headroom_bits(pairing.values.peak, format), "underflow": 0}
    )
