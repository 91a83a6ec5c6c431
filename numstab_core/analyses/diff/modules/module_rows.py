"""Turns the measurements of each pair of modules into a row of a diff's table, and into findings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numstab_core.analyses.diff.modules.module_faults import ModuleFault
from numstab_core.backends.torch.pairing.activation_cache import CallKey
from numstab_core.backends.torch.pairing.activation_patching import ModulePair
from numstab_core.engine import name_guesses
from numstab_core.engine.ops import op_names
from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.measures import difference_measures, headroom_bits, plain_rounding_db, value_measures
from numstab_core.results.details import Unmatched
from numstab_core.results.verdicts import Finding, verdict_of
from numstab_core.results.vocabulary import OpType, Role, Severity
from numstab_core.rules.ports import FLOOR_DB, PORT, PortedModule
from numstab_core.rules.rule import Location

_MOST_COSTLY = 3  # only this many modules can be named for their share of a quantised model's error
MODEL = "the model itself"


@dataclass(frozen=True)
class ModuleMeasurements:
    """What a diff measured of each pair of modules, by the reference's call."""

    wide: Mapping[CallKey, ModulePair] = field(default_factory=dict)  # with both sides in fp32
    faults: Mapping[CallKey, ModuleFault] = field(default_factory=dict)  # the pairs that differ even so
    as_it_is: Mapping[CallKey, ModulePair] = field(default_factory=dict)  # with the candidate in its own formats
    # The reference in the candidate's format, against itself. It shows what rounding alone costs there.
    reference_as_narrow: Mapping[CallKey, ModulePair] = field(default_factory=dict)
    unmatched: list[Unmatched] = field(default_factory=list)  # the modules without a partner


def call_name(key: CallKey) -> str:
    """The name of a module's call in the table. A module's second call is `name#2`."""
    module, call_number = key
    return _numbered(module or MODEL, call_number)


def _numbered(name: str, call_number: int) -> str:
    return f"{name}#{call_number}" if call_number > 1 else name


def judge_modules(
    measured: ModuleMeasurements, format: Format, label: str, severity: Severity
) -> tuple[list[dict[str, Any]], list[Finding]]:
    """Judge each pair of modules, and return the table's rows and the findings.

    `format` is what the candidate computes in, `label` what its verdict is filed under, and `severity` how bad the
    model's output is.
    """
    total_harm = sum(pair.harm for pair in measured.as_it_is.values()) or math.nan
    costliest = sorted(measured.as_it_is, key=lambda key: -measured.as_it_is[key].harm)[:_MOST_COSTLY]
    rows: list[dict[str, Any]] = []
    findings: list[Finding] = []
    for key, wide_pair in measured.wide.items():
        name = call_name(key)
        fault = measured.faults.get(key)
        narrow_pair = measured.as_it_is.get(key)
        narrow_reference = measured.reference_as_narrow.get(key)
        share = (narrow_pair.harm if narrow_pair else 0.0) / total_harm
        case = PortedModule(
            location=Location(name, module=key[0], op=fault.op if fault else "", format=label),
            subject=_subject(key, wide_pair.theirs),
            severity=severity,
            wide_db=fault.check.sqnr_db if fault else math.inf,
            floor_db=fault.floor_db if fault else FLOOR_DB,
            narrow_db=narrow_pair.worst.sqnr_db if narrow_pair else None,
            own_narrow_db=narrow_reference.worst.sqnr_db if narrow_reference else None,
            rounding_db=min(plain_rounding_db(format), FLOOR_DB),
            share=share if key in costliest else 0.0,
            about=" ".join(fault.explanation) if fault else "",
        )
        module_findings = list(PORT.findings(case))
        findings += module_findings
        row = _row(wide_pair, FP32, fault) if fault or narrow_pair is None else _row(narrow_pair, format, None)
        row.update(name=name, format=label, position=len(rows), verdict=verdict_of(module_findings), share=share)
        rows.append(row)

    # The findings on quantisation come last, the costliest first. The others keep the model's order.
    shares = {row["name"]: row["share"] for row in rows}
    findings.sort(key=lambda finding: -shares[finding.name] if finding.kind == "quantisation" else -math.inf)
    return rows, findings


def _subject(reference_call: CallKey, candidate_call: CallKey) -> str:
    """What a sentence about this pair starts with. It has the candidate's name too, if that differs."""
    module, call_number = reference_call
    subject = _numbered(module or "The model's own code", call_number)
    if subject.replace(".", "").isdecimal():  # as in a Sequential
        subject = f"Module {subject}"
    if candidate_call != reference_call:
        subject += f" (the candidate's {call_name(candidate_call)})"
    return subject


def _row(pair: ModulePair, format: Format, fault: ModuleFault | None) -> dict[str, Any]:
    """The measures of the pair's faulty tensor, or else of its worst."""
    call = pair.ours
    comparison = fault.check if fault else pair.worst
    return {
        **value_measures(pair.values),
        **difference_measures(comparison.difference, FP32, format),
        "module": call.key[0],
        "op": "compare",
        "op_type": _op_type_of(call.module_class),
        "role": Role.ACTIVATION,
        "dtype": format.name,
        "reference": FP32.name,
        "shape": tuple(call.results[0].shape),
        "headroom_bits": headroom_bits(pair.values.peak, format),
        "underflow": 0,
    }


def _op_type_of(module_class: str) -> OpType:
    if name_guesses.is_embedding_class(module_class):
        return OpType.EMBEDDING
    function = "linear" if name_guesses.is_linear_class(module_class) else ""
    op_type = op_names.op_type(function, module_class)
    return OpType.OTHER if op_type is OpType.ELEMENTWISE else op_type
