"""A plan: the fixes that were tried for a model, each with its code and what it was measured to do."""

from __future__ import annotations

import json
import math
import os
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.base.saving import write_file
from numstab_core.engine.code_checksum import CHECKSUM_COMMENT
from numstab_core.engine.precision import FixSubject, Precision
from numstab_core.results.checks import Check, CheckStatus, checks_in
from numstab_core.results.outputs.outcome import OutputFigures
from numstab_core.results.showing import lines
from numstab_core.results.showing.export import strict_json
from numstab_core.results.vocabulary import Status, Word
from numstab_core.results.wording import decibels_text, figure_text

VERSION = 1
HEADROOM_BITS = 2.0  # a module that comes nearer than this on one prompt overflows on another
_VERSION_KEY, _CHECKSUM_KEY = "numstab_plan", "checksum"
_LARGEST_BYTES = 100_000_000  # anything larger is no plan, and is not read


class FixKind(Word):
    CAST = "cast"  # the whole model, as it is
    CLAMP = "clamp"  # constants of a graph, into the format's range
    KEEP = "keep"  # some modules or their inputs, or some nodes, in fp32
    RESCALE = "rescale"  # large activations, by a power of two


@dataclass(frozen=True)
class Fix:
    """One way to run the model, with what it was measured to do."""

    kind: str  # a FixKind
    format: str
    summary: str
    met: bool  # the budget, on all batches, and with headroom
    bytes: int  # of parameters and buffers
    fp32_matmul_share: float
    headroom_bits: float  # of the activations that stay in the format, on the batches searched
    searched: OutputFigures
    held_out: OutputFigures | None
    modules: tuple[str, ...]  # those that it changes; of a graph, the nodes that stay in fp32
    code: str  # written from `precision`
    precision: Precision | None = field(hash=False)  # None in a plan from a numstab that did not store it

    def __post_init__(self) -> None:
        FixKind.store(self, "kind")


def is_for_a_graph(fix: Fix) -> bool:
    return fix.precision is not None and fix.precision.graph is not None


def folds_into_a_folder(fix: Fix) -> bool:
    """Whether it is a fix for diffusers in fp16 that lies wholly in the weights and the configs."""
    precision = fix.precision
    if precision is None or precision.applied_to != FixSubject.DIFFUSERS or precision.format != "fp16":
        return False
    return precision.rescale.survives_saving if precision.rescale else fix.kind == FixKind.CAST


@dataclass(frozen=True, repr=False)
class Plan:
    """The first of `fixes` is the one to use: the cheapest that meets the budget, or else the nearest."""

    source: str
    format: str
    max_kl: float | None
    min_sqnr_db: float | None
    fp32_bytes: int
    fixes: tuple[Fix, ...]
    evidence: str
    checks: tuple[Check, ...] = ()  # of the model under the first fix

    @property
    def met(self) -> bool:
        return self.fixes[0].met

    @property
    def bytes(self) -> int:
        return self.fixes[0].bytes

    @property
    def held_out(self) -> OutputFigures | None:
        """None if there was only one batch."""
        return self.fixes[0].held_out

    @property
    def code(self) -> str:
        """A Python file with `apply(model) -> model`, which takes the fp32 model. For ONNX, the nodes and constants."""
        return self.fixes[0].code

    def to_json(self) -> str:
        plain = asdict(self)
        of_first_fix = {key: plain["fixes"][0][key] for key in ("met", "bytes", "held_out")}
        values = {_VERSION_KEY: VERSION} | of_first_fix | plain
        return strict_json(values | {_CHECKSUM_KEY: _checksum(strict_json(values))})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, replacing only another plan that nobody has changed."""
        write_file(Path(path), self.to_json(), objection_to_replacing)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        """Read what `save` wrote. Its code stays text. Raises NumstabError if the file was changed since."""
        try:
            return from_json(Path(path).read_bytes(), Path(path).name)
        except OSError as error:
            raise NumstabError(f"{path} cannot be read: {error.strerror}.") from error

    def text(self, verbose: bool = False) -> str:
        """The fix to use, and all that were tried, as the command prints them. `verbose` adds what each check found."""
        text = [f"{self.source}: {headline(self)}", budget_text(self), *_fix_lines(self)]
        if verbose:
            return lines.as_text([*text, *lines.checks_in_full(self.checks), self.evidence])
        return lines.as_text([*text, *lines.checks_in_brief(self.checks)])

    def __repr__(self) -> str:
        return self.text()


def _fix_lines(plan: Plan) -> list[str]:
    def figures(measured: OutputFigures | None) -> str:
        """Format the figures that the budget is in."""
        if measured is None:
            return ""
        if measured.status != Status.SCORED:
            return measured.status.replace("_", " ")
        if measured.kl is None:
            return decibels_text(measured.sqnr_db)
        if plan.min_sqnr_db is None:
            return f"KL {measured.kl:.2g}"
        return f"KL {measured.kl:.2g}, {decibels_text(measured.sqnr_db)}"

    rows = [("fix", "", "searched", "held out", "of fp32", "fp32 matmuls", "headroom")]
    for fix in plan.fixes:
        size = f"{fix.bytes / plan.fp32_bytes:.1%}" if plan.fp32_bytes else "no weights"
        headroom = "overflows" if fix.headroom_bits < 0 else figure_text(fix.headroom_bits, ".1f", "bits", "unlimited")
        outcome = "pass" if fix.met else "fail"
        errors = figures(fix.searched), figures(fix.held_out)
        rows.append((f"{fix.kind} {fix.format}", outcome, *errors, size, f"{fix.fp32_matmul_share:.1%}", headroom))
    return lines.table_lines(rows, text_columns=2)


def budget_text(plan: Plan) -> str:
    kl = "" if plan.max_kl is None else f"KL at most {plan.max_kl:g}"
    sqnr = "" if plan.min_sqnr_db is None else f"SQNR at least {plan.min_sqnr_db:g} dB"
    return f"The budget is {' and '.join(filter(None, (kl, sqnr)))}, with {HEADROOM_BITS:g} bits of headroom."


def size_share(plan: Plan, fix: Fix) -> str:
    return f"{size_text(fix.bytes)}, {fix.bytes / plan.fp32_bytes:.1%} of fp32" if plan.fp32_bytes else "no weights"


def headroom_text(fix: Fix) -> str:
    if fix.headroom_bits < 0:
        return "overflows"
    return figure_text(fix.headroom_bits, ".1f", "bits of headroom", "unlimited headroom")


def headline(plan: Plan, chosen: Fix | None = None) -> str:
    """Sum up the plan's first fix, or another that the user has `chosen`."""
    fix = plan.fixes[0]
    if chosen is not None and chosen is not fix:
        return chosen.summary if chosen.met else f"This fix fails the budget, so do not ship it. {chosen.summary}"
    if not fix.met and {check.status for check in plan.checks} == {CheckStatus.PASSED, CheckStatus.OPEN}:
        return f"No fix could be verified. The likeliest: {fix.summary}"
    if not fix.met:
        return f"No fix meets the budget. The nearest: {fix.summary}"
    if fix.format == plan.format:
        return fix.summary
    costly = any(other.met and other.format == plan.format for other in plan.fixes)
    return f"No fix in {plan.format} {'is worth its cost' if costly else 'meets the budget'}. {fix.summary}"


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _score(values: dict[str, Any]) -> OutputFigures:
    sqnr_db = float(values["sqnr_db"])
    return OutputFigures(
        sqnr_db=sqnr_db,
        kl=_number(values["kl"]),
        top1=_number(values["top1"]),
        status=Status(values.get("status", Status.NOT_FINITE if math.isnan(sqnr_db) else Status.SCORED)),
        shortfall=str(values.get("shortfall", "")),
    )


def _fix(values: dict[str, Any]) -> Fix:
    return Fix(
        **{key: str(values[key]) for key in ("format", "summary", "code")},
        kind=FixKind(values["kind"]),
        precision=msgspec.convert(values.get("precision"), Precision | None),
        met=values["met"] is True,
        bytes=int(values["bytes"]),
        fp32_matmul_share=float(values["fp32_matmul_share"]),
        headroom_bits=float(values["headroom_bits"]),
        searched=_score(values["searched"]),
        held_out=_score(values["held_out"]) if values["held_out"] else None,
        modules=tuple(map(str, values["modules"])),
    )


def _checksum(text: str | bytes) -> str:
    """The CRC-32 of a plan's JSON values, which stays the same if a tool only lays them out anew."""
    values = json.loads(text, parse_int=float)
    values.pop(_CHECKSUM_KEY, None)
    return f"{zlib.crc32(json.dumps(values, sort_keys=True).encode()):08x}"


def _is_unchanged(values: dict[str, Any], content: bytes) -> bool:
    """Whether a plan matches its checksum. One without must show no sign of having had one."""
    if _CHECKSUM_KEY in values:
        return bool(values[_CHECKSUM_KEY] == _checksum(content))
    if CHECKSUM_COMMENT.encode() in content:  # a fix's code has had a checksum for as long as plans have
        return False
    return values.keys() <= {_VERSION_KEY, "met", "bytes", "held_out", *(field.name for field in fields(Plan))}


def _plan(values: dict[str, Any]) -> Plan:
    first, *others = map(_fix, values["fixes"])
    return Plan(
        source=str(values["source"]),
        format=str(values["format"]),
        max_kl=_number(values["max_kl"]),
        min_sqnr_db=_number(values["min_sqnr_db"]),
        fp32_bytes=int(values["fp32_bytes"]),
        fixes=(first, *others),
        evidence=str(values["evidence"]),
        checks=checks_in(values),
    )


def from_json(content: bytes, name: str) -> Plan:
    """Read a plan's file, called `name`. Raises NumstabError unless it is as numstab saved it."""
    try:
        values = json.loads(content)
        version = values[_VERSION_KEY]
        if version > VERSION:
            problem = f"has format version {version}; this numstab reads up to {VERSION}. Upgrade numstab"
        elif not _is_unchanged(values, content):
            problem = "was changed or damaged after numstab verified it, so its figures do not hold. Make it again"
        else:
            return _plan(values)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise NumstabError(f"{name} is not a plan that numstab saved, or it is damaged.") from error
    raise NumstabError(f"{name} {problem}.")


def objection_to_replacing(path: Path) -> str | None:
    if path.stat().st_size <= _LARGEST_BYTES:
        with suppress(NumstabError):
            Plan.load(path)
            return None
    return "has been edited, or is not a plan from numstab"
