"""Runs two models on the same inputs: a verdict from their outputs, and each module that is to blame."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from numstab_core.analyses.diff.diff_options import check_question
from numstab_core.analyses.diff.diff_result import Explanation, as_run
from numstab_core.analyses.diff.module_comparison import measure_modules
from numstab_core.analyses.diff.module_faults import new_tape
from numstab_core.analyses.diff.module_rows import judged
from numstab_core.analyses.diff.opening_candidates import Candidate, GraphFile, candidate_from, itself_as_candidate
from numstab_core.analyses.diff.output_matching import run_both
from numstab_core.analyses.diff.sides import as_it_is
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import CPU, RunOptions
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.base.progress import Progress, part_of, silent
from numstab_core.engine.schemes import activations_name
from numstab_core.models.inputs.prompt import InputOptions, Place
from numstab_core.models.sources.open_model import resolve_any
from numstab_core.models.sources.subject import GraphSubject, Subject
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled.targets import parse_target
from numstab_core.results.run import Run
from numstab_core.results.vocabulary import Severity
from numstab_core.results.wording import agreeing
from numstab_core.tensors.comparing.matching import parse_map

DIFFING = RunOptions()
_SWEEP_SHARE = 0.5  # of the progress bar


def diff(
    reference: Any,
    candidate: Any = None,
    inputs: Any = None,
    *,
    format: str | None = None,
    map: Mapping[str, str] | Iterable[str] | None = None,
    itself: str | None = None,
    data: Place | Sequence[Place] | None = None,
    output_kind: str | None = None,
    progress: Progress = silent,
) -> Run:
    """Run two models on the same inputs, and name each module of the candidate that computes something else.

    `reference` and `inputs` are as for `trace`. `candidate` is such a model too, or a quantised checkpoint. It runs in
    its own types, or in `format`. `map` replaces parts of either side's module names. Without a candidate, `itself`
    runs the reference with another "attention" kernel, "batched" with padding, or "cached".
    Either side may be an .onnx file.

        run = diff(model, port, torch.randn(8, 16))
        print(run.verdict, run.details["first_divergence"])
    """
    in_format, renames = check_question(candidate is not None, itself, format), parse_map(map)
    subject = resolve_any(reference, InputOptions(inputs, data=data), OutputOptions(output_kind), DIFFING, progress)
    with isolated(CPU):
        other = None if candidate is None else candidate_from(candidate, subject, progress)
    return diff_subject(subject, other, itself, in_format, renames, progress)


def diff_subject(
    subject: Subject | GraphSubject,
    candidate: Candidate | GraphFile | None,
    itself: str | None,
    format: Format | None,
    renames: Mapping[str, str],
    progress: Progress,
) -> Run:
    with isolated(CPU):
        if isinstance(subject, Subject) and not isinstance(candidate, GraphFile):
            return _diff_modules(subject, candidate, itself, format, renames, progress)
        if itself:
            raise NumstabError(
                "An ONNX graph cannot be run against itself in another way. Give a candidate, or a format."
            )
        from numstab_core.analyses.diff.node_comparison import diff_graphs  # it needs the onnx extra

        return diff_graphs(subject, candidate, format, renames, progress)


def _diff_modules(
    subject: Subject,
    candidate: Candidate | None,
    itself: str | None,
    format: Format | None,
    renames: Mapping[str, str],
    progress: Progress,
) -> Run:
    reference, tape = as_it_is(subject.model).widened(), new_tape() if len(subject.batches) == 1 else None
    other = (candidate or itself_as_candidate(subject, reference, itself)).in_format(format)
    swept = run_both(subject, partial(reference.run, hooks=tape), other.side.run, part_of(progress, 0, _SWEEP_SHARE))

    def explain(severity: Severity, worst: int) -> Explanation:
        progress(_SWEEP_SHARE, "Giving each module the reference's input")
        measured, unknown = measure_modules(subject, reference, other, subject.batches[worst], renames, tape)
        rows, findings = judged(measured, other.side.precision.narrow, other.format, severity)
        pairs = f"{counted(len(rows), 'pair')} of modules {agreeing(len(rows), 'was', 'were')}"
        evidence = (
            *_about(other),
            f"{pairs} compared on input {worst + 1:,}"
            + f", the worst of {len(swept.tallies):,}" * (len(swept.tallies) > 1)
            + ". Each module was given what its partner got in the reference.",
            *filter(None, [other.note]),
        )
        unread, is_quantised = (*other.unread, *unknown), bool(other.quantised_in)
        return Explanation(rows, findings, evidence, unread, measured.unmatched, is_quantised, is_unknown=bool(unknown))

    source = f"{other.label} against {subject.label}" if candidate else other.label
    return as_run(subject, source, other.format, swept, explain)


def _about(candidate: Candidate) -> list[str]:
    precision = candidate.side.precision
    if not candidate.quantised_in:
        return [f"The candidate ran in {precision.format}."]
    declared = {own.inputs.format for own in precision.layers.values() if own.inputs}
    inputs = sorted(activations_name(parse_target(name)) for name in declared)
    activations = (
        f"with the activations in {listed(inputs)} that it declares" if inputs else "with unquantised activations"
    )
    formats = listed(candidate.quantised_in)
    return [f"The candidate's {formats} weights were dequantised and run in {precision.format}, {activations}."]
