"""A diff with ONNX on either side. Two graphs are lined up by their values, and a torch model only at its outputs."""

import inspect
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from numstab_core.analyses.diff.diff_result import Explanation, as_run
from numstab_core.analyses.diff.module_rows import MODEL
from numstab_core.analyses.diff.opening_candidates import Candidate, GraphFile
from numstab_core.analyses.diff.output_matching import Running, run_both
from numstab_core.analyses.diff.sides import Side, as_it_is
from numstab_core.backends.onnx.cast_plan import CastPlan, cast_plan_for
from numstab_core.backends.onnx.declared import declared_inputs
from numstab_core.backends.onnx.graph import Graph
from numstab_core.backends.onnx.onnx_model import OnnxRunner
from numstab_core.backends.onnx.reading import read_graph
from numstab_core.backends.onnx.running.interpreter import Interpreter
from numstab_core.backends.onnx.running.kernels import NodeError
from numstab_core.backends.onnx.running.pairing import PairedValue, forced, partners
from numstab_core.backends.onnx.running.torch_names import op_type_of
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, part_of, silent
from numstab_core.engine.batch_metrics import pooled
from numstab_core.engine.precision import IN_FP32, Precision, expand_recipe
from numstab_core.models.inputs.graph_inputs import adapted
from numstab_core.models.sources.subject import GraphSubject, Subject
from numstab_core.numerics.formats import FP32, MODEL_FORMATS, Format
from numstab_core.numerics.measures import (
    DB_PER_BIT,
    difference_measures,
    headroom_bits,
    plain_rounding_db,
    value_measures,
)
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Finding, verdict_of
from numstab_core.results.vocabulary import Recipe, Role, Severity
from numstab_core.rules import ports
from numstab_core.rules.rule import Location

_BITS_LESS = 4
_QUANTISED = re.compile("Quantize|Integer|^QLinear|^QGemm|^QAttention|^QMoE|NBits|Bnb4")


@dataclass(frozen=True)
class GraphSide:
    runner: OnnxRunner
    precision: Precision = IN_FP32

    def walk(self, batch: Batch, narrowing: CastPlan | None) -> Interpreter:
        own = Batch((), adapted(declared_inputs(self.runner.graph), batch.args, batch.kwargs, self.runner.graph.label))
        return Interpreter(self.runner.machine, self.runner.feeds_of(own), narrowing)

    @cached_property
    def narrowing(self) -> CastPlan | None:
        return None if self.precision is IN_FP32 else cast_plan_for(self.runner.graph, self.precision)

    def run(self, batch: Batch) -> Any:
        return self.runner.output_of(self.walk(batch, self.narrowing))


def _graph_side(runner: OnnxRunner, format: Format | None) -> GraphSide:
    """As it is typed, unless another format is asked for."""
    own = runner.graph.own_format or next(iter(runner.graph.typed.values()), None)
    if format is FP32 or (name := (format or own or FP32).name) not in MODEL_FORMATS:
        return GraphSide(runner)
    return GraphSide(
        runner, expand_recipe(Recipe.LOAD if format in (None, runner.graph.own_format) else Recipe.CAST, name)
    )


def _on_torch(side: Side, batch: Batch) -> Any:
    """A graph's inputs go by name if the module has those names, and else in their order."""
    names = inspect.signature(side.model.forward).parameters
    known = {name: value for name, value in batch.kwargs.items() if name in names}
    if not batch.args and not ("input_ids" in known or len(known) == len(batch.kwargs)):
        return side.run(Batch(tuple(batch.kwargs.values()), {}))
    return side.run(batch if batch.args else Batch((), known))


def _quantised_in(graph: Graph) -> str:
    nodes = [node for node in graph.nodes.values() if _QUANTISED.search(node.op)]
    bits = [each.i for node in nodes for each in node.proto.attribute if each.name == "bits"]
    bits += [4 for values in graph.constants.values() if values.dtype.name.endswith("int4")]
    is_fp8 = any(values.dtype.name.startswith("float8") for values in graph.constants.values())
    return "" if not nodes else "fp8_e4m3" if is_fp8 else f"int{min(bits, default=8)}"


def diff_graphs(
    subject: Subject | GraphSubject,
    candidate: Candidate | GraphFile | None,
    format: Format | None,
    renames: Mapping[str, str],
    progress: Progress,
) -> Run:
    """`candidate` is a torch model, a graph, or None for the reference's own graph in `format`."""
    reference = GraphSide(subject.runner) if isinstance(subject, GraphSubject) else as_it_is(subject.model).widened()
    other: GraphSide | Side
    run: Running
    if isinstance(candidate, Candidate):
        other, label = candidate.in_format(format).side, candidate.label
        quantised_in, run = next(iter(candidate.quantised_in), ""), partial(_on_torch, other)
    else:
        assert candidate or isinstance(reference, GraphSide)
        runner = OnnxRunner(read_graph(*candidate)) if candidate else reference.runner  # type: ignore[union-attr]
        other, label = _graph_side(runner, format), runner.graph.label
        quantised_in, run = _quantised_in(runner.graph) if candidate else "", other.run
    if isinstance(reference, GraphSide) and isinstance(other, GraphSide):
        shared = [name for name in reference.runner.also_scored if name in other.runner.graph.makers]
        other.runner.also_scored = shared or other.runner.also_scored
    swept = run_both(subject, reference.run, run, part_of(progress, 0, 0.7))
    narrow = other.precision.narrow
    outcome, name = subject.task.outcome(swept.tallies), quantised_in or narrow.name

    def explain(severity: Severity, worst: int) -> Explanation:
        # An output that is as near as rounding leaves it clears every node, whatever two exports call their values.
        is_apart = not outcome.sqnr_db >= ports.node_floor_db(narrow) - ports.MATHEMATICS_DB
        found = Explanation(evidence=("Only the outputs were compared.",))
        if isinstance(reference, GraphSide) and isinstance(other, GraphSide):
            progress(0.7, "Giving each node the reference's input")
            nodes = _Nodes(reference, other, subject.batches[worst], renames)
            found = nodes.explanation(name, severity, is_apart and not quantised_in, worst)
        if not (found.findings or quantised_in) and narrow is FP32 and outcome.scored:
            graph = reference if isinstance(reference, GraphSide) else other
            assert isinstance(graph, GraphSide)
            floor_db = _floor_db(replace(subject, batches=subject.batches[worst : worst + 1]), graph)
            whole = Location(MODEL, format=name), "The candidate", severity, outcome.sqnr_db, floor_db
            found = replace(found, findings=list(ports.PORT.findings(ports.PortedModule(*whole))))
        how = f"in {narrow.name}" + ", with its quantised nodes as they are" * bool(quantised_in)
        unread = (*(candidate.unread if isinstance(candidate, Candidate) else ()), *_unmeasured(other))
        evidence = f"The candidate ran {how}.", *found.evidence
        return replace(found, evidence=evidence, unread=unread, is_quantised=bool(quantised_in), clears_all=False)

    return as_run(subject, f"{label} against {subject.label}" if candidate else label, name, swept, explain)


def _floor_db(subject: Subject | GraphSubject, side: GraphSide) -> float:
    """What rounding to fp32 leaves of the output. Models differ much in that, so it is tried with a few bits less."""
    graph, coarser = side.runner.graph, replace(FP32, precision=FP32.precision - _BITS_LESS)
    rounding = CastPlan(dict.fromkeys(graph.floats, coarser), {node: {} for node in graph.nodes.values()})

    def rounded(batch: Batch) -> Any:
        return side.runner.output_of(side.walk(batch, rounding))

    outcome = pooled(run_both(subject, side.run, rounded, silent).tallies)
    found = outcome.sqnr_db + _BITS_LESS * DB_PER_BIT - ports.NOTABLE_DB  # long sums round more than once
    return min(found, ports.node_floor_db(FP32)) if outcome.scored else ports.NOISIEST_FLOOR_DB


def _unmeasured(side: GraphSide | Side) -> tuple[Any, ...]:
    """A branch that was not entered may hold anything, in any format."""
    if not isinstance(side, GraphSide):
        return ()
    return side.runner.unmeasured(cast_plan_for(side.runner.graph, expand_recipe(Recipe.CAST, MODEL_FORMATS[0])))


class _Nodes:
    """Each of the candidate's values that the reference has too: widened, and as it really runs."""

    def __init__(self, reference: GraphSide, candidate: GraphSide, batch: Batch, renames: Mapping[str, str]) -> None:
        self._ours, self._theirs, self._format = (
            reference.runner.graph,
            candidate.runner.graph,
            candidate.precision.narrow,
        )
        names = partners(self._ours, self._theirs, renames)

        def measured(narrowing: CastPlan | None) -> dict[str, PairedValue]:
            found: dict[str, PairedValue] = {}
            with suppress(NodeError):  # the output's finding says so
                found.update(forced(reference.walk(batch, None), candidate.walk(batch, narrowing), names))
            return found

        self._wide = measured(None)
        self._as_it_is = self._wide if candidate.precision is IN_FP32 else measured(candidate.narrowing)

    def explanation(self, label: str, severity: Severity, may_differ: bool, batch: int) -> Explanation:
        rows, findings = list[dict[str, Any]](), list[Finding]()
        for name, real in self._as_it_is.items():
            node, wide = real.node, self._wide.get(name, real)
            case = ports.PortedModule(
                Location(node.name, node.name, node.op, label),
                str(node.site),
                severity,
                wide.sqnr_db if may_differ else math.inf,
                ports.node_floor_db(self._format),
                real.sqnr_db,
                about=self._other_constants(real),
                is_node=True,
            )
            findings += (found := list(ports.PORT.findings(case)))
            rows.append(self._row(name, real) | {"format": label, "position": len(rows), "verdict": verdict_of(found)})
        shared = counted(len(rows), "value")
        evidence = (
            f"On input {batch + 1:,}, the graphs were compared at {shared} that both name. Each node was given the "
            "reference's inputs."
        )
        return Explanation(
            rows, findings, evidence=(evidence if rows else "The graphs have no value names in common.",)
        )

    def _other_constants(self, paired: PairedValue) -> str:
        if paired.sqnr_db > plain_rounding_db(self._format) - ports.NOTABLE_DB:
            return ""
        shared = (name for name in paired.node.inputs if name in self._ours.weights and name in self._theirs.weights)
        for name in shared:
            ours, theirs = self._ours.weights[name], self._theirs.weights[name]
            if ours.size == theirs.size == 1 and not math.isclose(ours.item(), theirs.item(), rel_tol=2.0**-7):
                return f"Its constant {name} is {theirs.item():.4g}, and the reference's is {ours.item():.4g}."
        return ""

    def _row(self, name: str, paired: PairedValue) -> dict[str, Any]:
        node, format = paired.node, self._theirs.typed.get(name, self._format if not self._theirs.typed else FP32)
        suffix = f"#{node.outputs.index(name) + 1}" * (name != node.outputs[0])
        return (
            value_measures(paired.values)
            | difference_measures(paired.difference, FP32, format)
            | {
                "name": node.name + suffix,
                "module": node.name,
                "op": node.op,
                "op_type": op_type_of(node, self._theirs),
            }
            | {"role": Role.ACTIVATION, "dtype": format.name, "reference": FP32.name, "shape": paired.shape}
            | {"headroom_bits": headroom_bits(paired.values.peak, format), "underflow": 0, "share": math.nan}
        )
