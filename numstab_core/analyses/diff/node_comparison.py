"""A diff with ONNX on either side. Two graphs are lined up by their values, and a torch model only at its outputs."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from numstab_core.analyses.diff.diff_result import Explanation
from numstab_core.analyses.diff.model_pair import ModelPair
from numstab_core.analyses.diff.modules.module_rows import MODEL
from numstab_core.analyses.diff.output_matching import align_outputs
from numstab_core.analyses.diff.quantised_nodes import QuantisedNodes, inputs_for_shares
from numstab_core.backends.onnx.cast_plan import CastPlan, cast_plan_for
from numstab_core.backends.onnx.onnx_model import OnnxCandidate, OnnxModel
from numstab_core.backends.onnx.quantised.lining_up import IntegerGrid, quantised_pairs
from numstab_core.backends.onnx.running.kernels import NodeError
from numstab_core.backends.onnx.running.pairing import PairedValue, partners, patched_values
from numstab_core.backends.onnx.running.torch_names import op_type_of
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.phrases import counted
from numstab_core.engine.evaluate import evaluate, measure
from numstab_core.engine.judging.judgement import Judgement
from numstab_core.engine.precision import IN_FP32, expand_recipe
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.measures import (
    DB_PER_BIT,
    difference_measures,
    headroom_bits,
    plain_rounding_db,
    value_measures,
)
from numstab_core.results.skipped import Skipped
from numstab_core.results.verdicts import Finding, verdict_of
from numstab_core.results.vocabulary import Recipe, Role, Severity
from numstab_core.rules import ports
from numstab_core.rules.rule import Location

_BITS_LESS = 4  # than fp32 has, for the run that shows how much a model's output suffers from rounding
_SAME_CONSTANT = 2.0**-7  # relative: one step of bf16


def compare_graphs(
    model: LoadedModel, pair: ModelPair, judgement: Judgement, batch_index: int, renames: Mapping[str, str]
) -> Explanation:
    """Compare two graphs node by node. Where one side is a torch model, only the outputs can be compared."""
    reference, candidate = pair.reference, pair.candidate.executable
    batch = model.batches[batch_index]
    outcome = judgement.output.outcome
    if pair.own_files.comparison.changes_the_run:  # the two models are to be compared, and not their files
        alone = candidate.under(pair.precision)
        (evaluation,) = evaluate(reference, [alone], model.task, model.batches, align=align_outputs, generate=False)
        outcome = evaluation.outcome()
    format = pair.precision.narrow
    is_quantised = bool(pair.candidate.quantised_in)

    explanation = Explanation(evidence=("Only the outputs were compared.",))
    if isinstance(reference, OnnxModel) and isinstance(candidate, OnnxModel):
        # An output that is as near as rounding leaves it clears every node, whatever two exports call their values.
        is_near = outcome.sqnr_db >= ports.node_floor_db(format) - ports.OTHER_FUNCTION_MARGIN_DB
        nodes = _NodeComparison(reference, candidate, pair, model, batch, renames)
        may_differ = not is_near and not is_quantised
        explanation = nodes.explanation(pair.format, judgement.output_severity, may_differ, batch_index)
    if format is FP32 and outcome.scored and not explanation.findings and not is_quantised:
        graph_model = reference if isinstance(reference, OnnxModel) else candidate
        assert isinstance(graph_model, OnnxModel)
        whole = ports.PortedModule(
            location=Location(MODEL, format=pair.format),
            subject="The candidate",
            severity=judgement.output_severity,
            wide_db=outcome.sqnr_db,
            floor_db=_fp32_floor_db(graph_model, batch, model.task),
        )
        explanation = replace(explanation, findings=list(ports.PORT.findings(whole)))

    how = f"in {format.name}, with its quantised nodes as they are" if is_quantised else f"in {format.name}"
    return replace(
        explanation,
        evidence=(f"The candidate ran {how}.", *explanation.evidence),
        unread=_unreached_nodes(candidate) if isinstance(candidate, OnnxModel) else (),
        compared_every_part=False,
    )


def _fp32_floor_db(model: OnnxModel, batch: Batch, task: Task) -> float:
    """What rounding to fp32 leaves of the output. Models differ much in that, so it is tried with a few bits less."""
    graph = model.graph
    coarser = replace(FP32, precision=FP32.precision - _BITS_LESS)
    rounding = CastPlan(dict.fromkeys(graph.floats, coarser), {node: {} for node in graph.nodes.values()})
    outcome = measure(model, OnnxCandidate(model, IN_FP32, rounding), task.for_any_model(), [batch])
    if not outcome.scored:
        return ports.NOISIEST_FLOOR_DB
    floor_db = (
        outcome.sqnr_db + _BITS_LESS * DB_PER_BIT - ports.FEW_ROUNDINGS_MARGIN_DB
    )  # long sums round more than once
    return min(floor_db, ports.node_floor_db(FP32))


def _unreached_nodes(model: OnnxModel) -> tuple[Skipped, ...]:
    """The nodes in branches that no input entered. They may hold anything, in whatever format the candidate runs."""
    return model.unmeasured(cast_plan_for(model.graph, expand_recipe(Recipe.CAST, "bf16")))


class _NodeComparison:
    """Measures each of the candidate's values that the reference has too: in fp32, and as it really runs."""

    def __init__(
        self,
        reference: OnnxModel,
        candidate: OnnxModel,
        pair: ModelPair,
        model: LoadedModel,
        batch: Batch,
        renames: Mapping[str, str],
    ) -> None:
        self._reference = reference.graph
        self._candidate = candidate.graph
        self._format = pair.precision.narrow
        names = partners(self._reference, self._candidate, renames)
        grids: Mapping[str, IntegerGrid] = {}
        self._quantised: QuantisedNodes | None = None
        self._shares: dict[str, float] = {}  # of the quantised values
        self._inputs_for_shares = inputs_for_shares(model.batches, batch)
        if pair.candidate.quantised_in:
            pairs = quantised_pairs(self._reference, self._candidate, names)
            names, grids = pairs.names, pairs.grids
            self._quantised = QuantisedNodes(reference, candidate, pairs)
            by_partner = self._quantised.shares(self._inputs_for_shares, model.task)
            self._shares = {name: by_partner.get(partner, 0.0) for name, partner in names.items()}

        def measured(casts: CastPlan | None) -> dict[str, PairedValue]:
            values: dict[str, PairedValue] = {}
            partners_met = set()  # a quantiser may give each reader a copy of its own
            runs = reference.interpreter(batch), candidate.interpreter(batch, casts)
            with suppress(NodeError):  # the output's finding says so
                for name, value, _ in patched_values(*runs, names, grids):
                    if names[name] in partners_met:
                        continue
                    partners_met.add(names[name])
                    values[name] = (
                        replace(value, node=self._quantised.original_node(name)) if self._quantised else value
                    )
            return values

        self._in_fp32 = measured(None)
        self._as_it_is = self._in_fp32
        if self._format is not FP32:
            self._as_it_is = measured(cast_plan_for(candidate.graph, pair.precision))

    def explanation(self, format_label: str, severity: Severity, may_differ: bool, batch_index: int) -> Explanation:
        """A row for each value, with the findings. Unless they `may_differ`, the nodes compute the same function."""
        rows: list[dict[str, Any]] = []
        findings: list[tuple[float, Finding]] = []  # each with its node's share
        for name, value in self._as_it_is.items():
            node = value.node
            case = ports.PortedModule(
                location=Location(node.name, node.name, node.op, format_label),
                subject=str(node.site),
                severity=severity,
                wide_db=self._in_fp32.get(name, value).sqnr_db if may_differ else math.inf,
                floor_db=ports.node_floor_db(self._format),
                narrow_db=value.sqnr_db,
                share=self._shares.get(name, 0.0),
                about=self._quantised.cause(name) if self._quantised else self._other_constant(value),
                is_node=True,
            )
            about_node = list(ports.PORT.findings(case))
            findings += [(case.share, finding) for finding in about_node]
            judged = {"format": format_label, "position": len(rows), "verdict": verdict_of(about_node)}
            rows.append(self._row(name, value) | judged)
        if not rows:
            return Explanation(evidence=("The graphs have no value names in common.",))
        evidence = (
            f"On input {batch_index + 1:,}, the graphs were compared at {counted(len(rows), 'value')} that both name. "
            "Each node was given the reference's inputs."
        )
        if self._quantised:
            inputs = counted(len(self._inputs_for_shares), "input")
            evidence += f" Its share was measured on {inputs}, by giving the reference that node's result alone."
        most_harmful_first = [finding for _, finding in sorted(findings, key=lambda entry: -entry[0])]
        return Explanation(rows, most_harmful_first, evidence=(evidence,))

    def _other_constant(self, value: PairedValue) -> str:
        """A sentence on a scalar constant of the node that is not the reference's, if that may explain its error."""
        if value.sqnr_db > plain_rounding_db(self._format) - ports.FEW_ROUNDINGS_MARGIN_DB:
            return ""
        for name in value.node.inputs:
            expected, given = self._reference.weights.get(name), self._candidate.weights.get(name)
            if expected is None or given is None or expected.size != 1 or given.size != 1:
                continue
            if not math.isclose(expected.item(), given.item(), rel_tol=_SAME_CONSTANT):
                return f"Its constant {name} is {given.item():.4g}, and the reference's is {expected.item():.4g}."
        return ""

    def _row(self, name: str, value: PairedValue) -> dict[str, Any]:
        node = value.node
        typed = self._candidate.typed
        format = typed.get(name, FP32) if typed else self._format
        return {
            **value_measures(value.values),
            **difference_measures(value.difference, FP32, format),
            "name": f"{node.name}#{node.outputs.index(name) + 1}" if name in node.outputs[1:] else node.name,
            "module": node.name,
            "op": node.op,
            "op_type": op_type_of(node, self._reference if self._quantised else self._candidate),
            "role": Role.ACTIVATION,
            "dtype": format.name,
            "reference": FP32.name,
            "shape": value.shape,
            "headroom_bits": headroom_bits(value.values.peak, format),
            "underflow": 0,
            "share": self._shares.get(name, math.nan),
        }
