"""What to do with a model, given its verdicts: the worst news, its cause, and the smallest safe format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numstab_core.base.phrases import listed, size_text
from numstab_core.results.details import TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.showing.format_rows import NOT_RUN, FormatRow
from numstab_core.results.table import has_steps
from numstab_core.results.verdicts import worst_verdict
from numstab_core.results.vocabulary import Recipe, Role, RunKind, Verdict

_TORCH_TYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}
_RECIPE_WORDS = {Recipe.CAST: "after a plain cast", Recipe.AUTOCAST: "under autocast", Recipe.LOAD: "as it loads"}
_RECIPE_CODE = {
    Recipe.CAST: ("Cast it with", "model.to({})"),
    Recipe.AUTOCAST: ("Run it under", 'torch.autocast("cuda", {})'),
    Recipe.LOAD: ("Load it with", "from_pretrained(..., dtype={})"),
}


class Step(NamedTuple):
    """One thing to do. A sentence that leads up to a line of code has no full stop."""

    text: str
    code: str = ""


@dataclass(frozen=True)
class Recommendation:
    """The top of Home and Model run. Each format that it advises was judged safe."""

    headline: str
    cause: str  # of the bad news, if there is any
    steps: tuple[Step, ...]
    focus: FormatRow  # whose checks are shown first
    best: FormatRow | None  # the smallest that is safe
    trouble: FormatRow | None  # the worst of those in 16 bits or more, if any is not safe


def recommend(rows: Sequence[FormatRow], run: Run) -> Recommendation:
    """Sum up one model's rows, of which there is at least one. `run` is any of the Runs that they come from."""
    wide_trouble = [row for row in rows if row.bits >= 16 and row.is_in_trouble]
    trouble = max(wide_trouble, key=lambda row: Verdict(row.verdict).rank, default=None)
    awaits_a_run = any(row.verdict == NOT_RUN for row in rows)
    narrow_trouble = [] if awaits_a_run else _best_of_each_failing_width(rows)
    is_a_dump = all(row.output is None for row in rows) and not holds_weights(run)
    # Values that a model computed are held in the type that it computes in, which is never a scaled format.
    for_a_dump = _smallest_safe([row for row in rows if row.bits >= 16]) if is_a_dump else None
    best = for_a_dump or _smallest_safe(rows)

    news = _wide_news(wide_trouble, rows, run) if trouble else _narrow_news(narrow_trouble)
    if all(row.output and row.verdict == Verdict.SAFE for row in rows) and len(rows) > 1:
        news = "safe in every format that was tried."
    data = TraceDetails.of(run).data if run.kind == RunKind.TRACE else None
    inputs = " That is on made-up inputs." if (data and data.made_up) or run.details.get("made_up") else ""
    to_explain = trouble or next(iter(narrow_trouble), None)
    return Recommendation(
        headline=f"{_capitalised(news)} {_what_to_use(best, rows, run)}".strip() + inputs,
        cause=_cause(to_explain, rows),
        steps=tuple(_steps(rows, best, trouble, run)),
        focus=trouble or best or rows[0],
        best=best,
        trouble=trouble,
    )


def _cause(row: FormatRow | None, rows: Sequence[FormatRow]) -> str:
    """The row's worst finding. The headline gives only a width under 16 bits, so such a row is named here."""
    if row is None or row.finding is None:
        return ""
    is_named = row.bits >= 16 or len(rows) == 1 or row.name in row.finding.message
    return row.finding.message if is_named else f"{row.finding.message} That is in {row.name}."


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def _smallest_safe(rows: Sequence[FormatRow]) -> FormatRow | None:
    """Of those of about one size, the most exact; and of equals, one that is loaded so, which needs no fp32 copy."""

    def cost(row: FormatRow) -> tuple[float, float, bool]:
        size = round(row.bytes_after / row.bytes_before, 2) if row.bytes_before else row.bits / 32
        return size, -round(row.sqnr_db, 0), row.recipe is not Recipe.LOAD

    return min((row for row in rows if row.verdict == Verdict.SAFE), key=cost, default=None)


def _best_of_each_failing_width(rows: Sequence[FormatRow]) -> list[FormatRow]:
    """For each width under 16 bits in which nothing is safe, the row that comes nearest. The widest is first."""
    nearest = []
    for bits in sorted({row.bits for row in rows if row.bits < 16}, reverse=True):
        of_width = [row for row in rows if row.bits == bits]
        if all(row.is_in_trouble for row in of_width):
            nearest.append(min(of_width, key=lambda row: Verdict(row.verdict).rank))
    return nearest


def _narrow_news(nearest: Sequence[FormatRow]) -> str:
    """Such as "unsafe in 4 bits, and risky in 8 bits"."""
    phrases = []
    for verdict in (Verdict.UNSAFE, Verdict.RISKY):
        widths = [str(row.bits) for row in nearest if row.verdict == verdict]
        if widths:
            phrases.append(f"{verdict} in {listed(widths)} bits")
    return f"{', and '.join(phrases)}." if phrases else ""


def _wide_news(troubled: Sequence[FormatRow], rows: Sequence[FormatRow], run: Run) -> str:
    """Such as "unsafe in fp16 after a plain cast". Recipes are named where another one is safe."""
    if all(row.finding and row.finding.format is None for row in troubled) and len(troubled) > 1:
        return f"{worst_verdict(row.verdict for row in troubled)} in every format."
    formats_by_verdict: dict[Verdict, list[str]] = {Verdict.UNSAFE: [], Verdict.RISKY: []}
    for format in dict.fromkeys(row.format for row in troubled):
        failing = [row for row in troubled if row.format == format]
        words = format
        if len(failing) < sum(row.format == format for row in rows):
            words += " " + " or ".join(_RECIPE_WORDS[row.recipe] for row in failing if row.recipe)
        formats_by_verdict[worst_verdict(row.verdict for row in failing)].append(words)
    news = ", and ".join(f"{verdict} in {listed(names)}" for verdict, names in formats_by_verdict.items() if names)
    return f"{news}, but only for the optimizer's state." if _is_the_optimizers(troubled, run) else f"{news}."


def _is_the_optimizers(troubled: Sequence[FormatRow], run: Run) -> bool:
    """Whether all that is wrong in these formats is in an optimizer's state."""
    state = set(run.table["name"][run.table["role"] == Role.OPTIMIZER].unique())
    formats = {None, *(row.format for row in troubled)}
    serious = (finding for finding in run.findings if finding.is_serious and finding.format in formats)
    return bool(state) and all(finding.name in state for finding in serious)


def holds_weights(run: Run) -> bool:
    """Whether the stored values are a checkpoint's, and not a dump of what a model computed."""
    return not run.table["role"].isin([Role.ACTIVATION, Role.GRADIENT]).any()


def _what_to_use(best: FormatRow | None, rows: Sequence[FormatRow], run: Run) -> str:
    if best is None:
        return "The model has not been run yet." if any(row.verdict == NOT_RUN for row in rows) else ""
    in_16_bits = _smallest_safe([row for row in rows if row.bits == 16])
    if best.output is None:
        formats = dict.fromkeys(row.format for row in (in_16_bits, best) if row)
        return f"The {'weights' if holds_weights(run) else 'values'} fit {listed(formats)}."
    if best.recipe:
        return f"{_to_run_in(best, rows)}."
    return f"{_to_run_in(in_16_bits, rows)}, or {best.name} to go smaller." if in_16_bits else f"Use {best.name}."


def _to_run_in(row: FormatRow, rows: Sequence[FormatRow]) -> str:
    """Such as "Use bf16", with the recipe where a plain cast will not do."""
    if row.recipe is Recipe.AUTOCAST:
        return f"Use {row.format} under autocast"
    needs_loading = any(
        other.format == row.format and other.recipe is Recipe.CAST and other.is_in_trouble for other in rows
    )
    return f"Load it in {row.format}" if needs_loading else f"Use {row.format}"


def _steps(rows: Sequence[FormatRow], best: FormatRow | None, trouble: FormatRow | None, run: Run) -> Iterator[Step]:
    """How to get the smallest safe format, and then what to do for someone who cannot use that one."""
    if best:
        yield _how_to_get(f"The smallest that is safe is {best.format}", best, run)
    in_16_bits = _smallest_safe([row for row in rows if row.bits == 16])
    if in_16_bits and in_16_bits is not best:
        yield _how_to_get(f"Without quantising, use {in_16_bits.format}", in_16_bits, run)
    if best and best.output is None and (run.table["role"] == Role.OPTIMIZER).any():
        yield Step("Keep the original to resume training from, since the optimizer's state needs fp32.")
        if trouble and _is_the_optimizers([trouble], run):
            return
    if trouble is None or trouble.finding is None:
        return
    safe_recipe = _smallest_safe([row for row in rows if row.format == trouble.format])
    if safe_recipe is None:
        lead = f"For {trouble.format}: " if trouble.finding.format and best else ""
        yield Step(lead + trouble.finding.advice)
    elif safe_recipe is not in_16_bits:
        yield _how_to_get(f"There is a safe way to run it in {safe_recipe.format} too", safe_recipe, run)


def _how_to_get(lead: str, row: FormatRow, run: Run) -> Step:
    text = f"{lead}, at {size_text(row.bytes_after)}." if row.bytes_after else f"{lead}."
    if row.is_graph and row.recipe:
        if row.recipe is Recipe.LOAD:
            return Step(f"{text} The file is in it already.")
        if row.format == "fp16":
            return Step(f"{text} Write it with", "numstab convert model.onnx out.onnx --format fp16")
        return Step(f"{text} numstab writes no ONNX in bf16.")
    if run.source.endswith(".onnx") and not row.is_graph:
        return Step("That is of the graph's constants. To learn what it computes, run", "numstab trace model.onnx")
    if row.recipe:
        words, code = _RECIPE_CODE[row.recipe]
        return Step(f"{text} {words}", code.format(_TORCH_TYPES[row.format]))
    if row.output is None and not holds_weights(run):
        return Step(f"{lead}. That holds for these values, and other inputs may give larger ones.")
    if row.bits < 16 and row.output:
        scope = " That was run in fp32." if run.kind == RunKind.SCAN else ""
        return Step(f"{text}{scope} Trade-offs shows what can be written for a runtime, and measures that.")
    if row.bits < 16:
        return Step(f"{text} To write it, open the weights with their config.")
    if has_steps(run.table):
        text = f"{text} That holds at every step. Write any one of them with"
        return Step(text, f"numstab convert CHECKPOINT out.safetensors --format {row.format}")
    return Step(f"{text} Write it with", f"numstab convert SOURCE out.safetensors --format {row.format}")
