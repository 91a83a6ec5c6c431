"""Runs a fix's code on a copy of the model: op by op for the search, and plainly to verify it."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from numstab_core.backends.torch.interception.intercept import HALVES, Call
from numstab_core.backends.torch.interception.tracer import Tracer
from numstab_core.backends.torch.precision.emulation import LowPrecision, Recipe
from numstab_core.backends.torch.precision.python_code import compiled
from numstab_core.backends.torch.structure import stored_bytes
from numstab_core.backends.torch.workload import Subject, fresh, infer
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.execution import op_names
from numstab_core.execution.records import OpRecord
from numstab_core.models.tasks.scoring import Outcome, Scorer
from numstab_core.models.tracing.trace import Prepared

MATMUL_LIKE = op_names.MATMULS | op_names.ATTENTION | op_names.CONVOLUTIONS


@dataclass(frozen=True)
class Budget:
    max_kl: float | None
    min_sqnr_db: float | None

    def used(self, outcome: Outcome) -> float:
        """The share of it that this error takes."""
        if not outcome.finite:
            return math.inf
        by_kl = 0.0 if self.max_kl is None else (outcome.kl or 0.0) / self.max_kl
        return max(
            by_kl, 0.0 if self.min_sqnr_db is None else 10 ** min((self.min_sqnr_db - outcome.sqnr_db) / 10, 300)
        )


@dataclass(frozen=True)
class Traced:
    steps: list[OpRecord]
    outcome: Outcome
    failed_module: str | None  # if it raised
    differentiable: bool

    def peak(self, step: OpRecord) -> float:
        """Of the values that reach the output."""
        if self.differentiable and not step.sensitive and (step.counterpart or step.inputs):
            return 0.0
        return math.inf if step.own.broken else step.own.peak


@dataclass(frozen=True)
class Verified:
    outcome: Outcome
    bytes: int
    fp32_matmul_share: float


def fixed(subject: Subject, code: str) -> Subject:
    copy = fresh(subject)  # it shares the parameters' memory, which fixes replace and never write to
    return replace(copy, model=compiled(code)(copy.model))


def trace_code(prepared: Prepared, recipe: Recipe, code: str, progress: Progress) -> Traced:
    low, reference = fixed(prepared.subject, code), prepared.reference
    tracer = Tracer(recipe, low, fresh(prepared.subject), reference, torch.float32, progress)
    try:
        outcome = reference.judge.outcome(infer(low, recipe.device, tracer))
    except NumstabError:
        raise
    except Exception:
        return Traced(tracer.steps, Outcome(False, math.nan), tracer.failed_module or "", reference.differentiable)
    return Traced(tracer.steps, outcome, None, reference.differentiable)


class _Counting(LowPrecision):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.work: Counter[bool] = Counter()  # floating-point operations, by whether they are in fp32

    def handle(self, call: Call) -> Any:
        if call.op not in MATMUL_LIKE or not call.operands:
            return super().handle(call)
        with FlopCounterMode(display=False) as counter:
            result = super().handle(call)
        # torch has no count for fused attention and recurrent layers on a CPU.
        first, *others = call.operands
        each = (
            2 * others[0].shape[-2]
            if call.op in op_names.ATTENTION
            else sum(t.numel() for t in others if t.dim() == 2) / first.shape[-1]
        )
        self.work[first.dtype not in HALVES] += counter.get_total_flops() or int(2 * first.numel() * each)
        return result


def verify_code(subject: Subject, judge: Scorer, recipe: Recipe, code: str) -> Verified:
    low, counting = fixed(subject, code), _Counting(recipe)
    try:
        outputs = infer(low, recipe.device, counting)
    except Exception:
        outputs = [None] * len(subject.batches)
    return Verified(
        judge.outcome(outputs), stored_bytes(low.model), counting.work[True] / max(counting.work.total(), 1)
    )
