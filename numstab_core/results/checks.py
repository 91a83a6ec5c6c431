"""The checks that a verdict rests on. The list is the same for every command, and `safe` means that all have passed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numstab_core.base.phrases import counted
from numstab_core.results.verdicts import Finding, worst_first
from numstab_core.results.vocabulary import Word


class CheckName(Word):
    """The checks, in the order in which they are shown."""

    READ = "Everything was read"
    REFERENCE = "The reference is sound"
    RAN = "Everything ran"
    RANGE = "Every value stays in range"
    OUTPUT = "The output holds, in every slice"
    TASK = "The task holds"
    # A training run has these in place of those about a reference, an output and a task.
    GRADIENTS = "Gradients arrive"
    TRUE_SIZE = "They reach the optimizer at their true size"
    MOVED = "The optimizer moves the weights"
    SEEN = "The next forward pass sees them"
    LOSS = "The loss is alive"


class CheckStatus(Word):
    """How a check came out, from best to worst."""

    PASSED = "passed"
    OPEN = "open"  # it could not be settled, which holds the verdict at risky
    FAILED = "failed"


@dataclass(frozen=True)
class Check:
    """One check of a result. Its text says what was measured, what is wrong, or what would settle it."""

    name: str  # a CheckName
    status: str  # a CheckStatus
    text: str

    def __post_init__(self) -> None:
        CheckName.store(self, "name")
        CheckStatus.store(self, "status")


# The check that a kind of finding is held against. Any other kind fails the check of the output.
_CHECK_OF_KIND = {
    "unread": (CheckName.READ, CheckStatus.OPEN),
    "unmatched": (CheckName.READ, CheckStatus.OPEN),
    "setting": (CheckName.READ, CheckStatus.OPEN),
    "rounded_reference": (CheckName.REFERENCE, CheckStatus.OPEN),
    "unreached": (CheckName.RAN, CheckStatus.OPEN),
    "exception": (CheckName.RAN, CheckStatus.FAILED),
    "coarse": (CheckName.OUTPUT, CheckStatus.OPEN),
    "uncertain": (CheckName.OUTPUT, CheckStatus.OPEN),
    "uncertain_task": (CheckName.TASK, CheckStatus.OPEN),
    "task_measure": (CheckName.TASK, CheckStatus.FAILED),
} | dict.fromkeys(
    ("overflow", "headroom", "growth", "constant", "mask", "nan", "inf", "non_finite"),
    (CheckName.RANGE, CheckStatus.FAILED),
)


_HIDDEN = "It is not settled until the checks above have passed."


def is_about_range(finding: Finding) -> bool:
    return _CHECK_OF_KIND.get(finding.kind) == (CheckName.RANGE, CheckStatus.FAILED)


def all_passed(checks: Iterable[Check]) -> bool:
    return all(check.status == CheckStatus.PASSED for check in checks)


def check_from(name: CheckName, status: CheckStatus, findings: Sequence[Finding]) -> Check:
    """The check that these findings keep from passing. An open one says what would close it."""
    worst = worst_first(findings)[0]
    text = f"{worst.message} {worst.advice}" if status is CheckStatus.OPEN else worst.message
    if len(findings) > 1:
        text += f" See also {counted(len(findings) - 1, 'other finding')}."
    return Check(name, status, text)


def held_against(
    checks: Iterable[Check],
    findings: Iterable[Finding],
    check_of_kind: Mapping[str, tuple[CheckName, CheckStatus]] = _CHECK_OF_KIND,
    otherwise: CheckName = CheckName.OUTPUT,
) -> tuple[Check, ...]:
    """The checks, with each one made as bad as the serious findings of its kinds say."""
    groups: dict[tuple[CheckName, CheckStatus], list[Finding]] = {}
    for finding in findings:
        if finding.is_serious:
            groups.setdefault(check_of_kind.get(finding.kind, (otherwise, CheckStatus.FAILED)), []).append(finding)
    by_name = {check.name: check for check in checks}
    for (name, status), group in groups.items():
        if name not in by_name or status.rank > CheckStatus(by_name[name].status).rank:
            by_name[name] = check_from(name, status, group)
    return tuple(by_name.values())


def checks_of_values(
    findings: Iterable[Finding], measured_values: int, formats_run: Sequence[str]
) -> tuple[Check, ...]:
    """The checks of a result that rests on stored or recorded values. `formats_run` are those in which a model ran."""
    was_run = f"The model was run in {', '.join(formats_run)}." if formats_run else ""
    texts = {
        CheckName.READ: f"{counted(measured_values, 'value')} were measured, and nothing was left unread.",
        CheckName.REFERENCE: "The values are taken as they were given.",
        CheckName.RAN: was_run or "No model was run, so the verdict is of these values, and not of what they compute.",
        CheckName.RANGE: "No value overflows, comes close to it, or is NaN.",
        CheckName.OUTPUT: "Nothing loses more than its limit allows.",
        CheckName.TASK: "No measure of a task is past its limit." if was_run else "Without a run, there is no task.",
    }
    checks = held_against((Check(name, CheckStatus.PASSED, text) for name, text in texts.items()), findings)
    passed = {check.name for check in checks if check.status == CheckStatus.PASSED}
    if not formats_run or passed >= {CheckName.RAN, CheckName.RANGE}:
        return checks
    # A model that overflows or raises gets no finding on its output, which is therefore not known to hold.
    hidden = passed & {CheckName.OUTPUT, CheckName.TASK}
    return tuple(Check(check.name, CheckStatus.OPEN, _HIDDEN) if check.name in hidden else check for check in checks)


def checks_in(stored: Mapping[str, Any]) -> tuple[Check, ...]:
    """The checks in a file's JSON. A file from before they were listed has none."""
    return tuple(Check(check["name"], check["status"], str(check["text"])) for check in stored.get("checks", ()))
