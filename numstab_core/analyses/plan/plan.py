"""The plan: the cheapest fix that lets a model run in fp16 or bf16, verified by running its code. See docs/fixes.md."""

from collections.abc import Sequence
from typing import Any

from numstab_core.analyses.defaults import MAX_KL
from numstab_core.analyses.plan.budget import BudgetOptions
from numstab_core.analyses.plan.fix_search import FixSearch
from numstab_core.analyses.plan.module_search import ModuleSearch
from numstab_core.analyses.plan.saved_plan import Plan
from numstab_core.analyses.plan.verified_fixes import VerifiedFix, Verifier, ranked
from numstab_core.backends.backend import BackendModel
from numstab_core.backends.torch.devices import names_a_cpu, parse_device
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent, stage_progress
from numstab_core.engine.judge import doubt_about_reference
from numstab_core.engine.precision import expand_recipe
from numstab_core.models.inputs.hold_out import Split, hold_out
from numstab_core.models.inputs.prompt import DataPath, InputOptions
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.models.sources.open_model import open_model
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.models.tasks.scoring import CustomMetric
from numstab_core.results.outcome import Outcome
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import Recipe

_ENOUGH_HELD_OUT = 4  # batches. With fewer, a fix often meets none of the inputs that are hard for it.


def plan(
    model: Any,
    inputs: Any = None,
    format: str = "fp16",
    max_kl: float = MAX_KL,
    *,
    min_sqnr_db: float | None = None,
    data: DataPath | Sequence[DataPath] | None = None,
    target: str | None = None,
    image: DataPath | None = None,
    output_kind: str | None = None,
    metric: CustomMetric | None = None,
    device: str | None = None,
    progress: Progress = silent,
    **thresholds: float,
) -> Plan:
    """Find the cheapest way to run `model` in `format` within a budget, and verify it on batches that were held out.

    The model, its inputs and its output are given as for `trace`, except that each text is a batch of its own. Every
    second batch is held out of the search. `max_kl` applies to logits; any other output must reach `min_sqnr_db`, by
    default 30. The fixed model must also be judged safe, by the `thresholds` that `trace` takes.

        found = plan(model, [batch_1, batch_2], "fp16")
        print(found.met, found.code)

    For an .onnx file, `convert(model, "out.onnx", plan=found)` writes the fix.

    Raises NumstabError as `trace` does, and if the output is not finite in fp32 either.
    """
    format = expand_recipe(Recipe.CAST, format).format
    budget = BudgetOptions(max_kl, min_sqnr_db, thresholds)
    run_options = plan_run_options(device)
    input_options = InputOptions(inputs, target, image, apart=True, data=data)
    loaded = open_model(ModelSource.of(model), input_options, OutputOptions(output_kind, metric), run_options, progress)
    return plan_for(loaded, format, budget, run_options, progress)


def plan_run_options(device: str | None) -> RunOptions:
    """What a usual plan asks of a model: it finds four fixes, and traces each once more to judge it."""
    return RunOptions(parse_device(device), candidates=4, traces=6, cpu_only=names_a_cpu(device))


def plan_for(
    model: LoadedModel, format: str, budget_options: BudgetOptions, run_options: RunOptions, progress: Progress
) -> Plan:
    """Have the model's search propose fixes, round by round, until one is verified."""
    model.check_whole()
    with isolated(run_options.device):
        reference = model.executable.prepared(run_options, model.batches, progress)
        search = _search_for(reference, format, stage_progress(progress, 0.1, 0.8))
        split = hold_out(model.batches, every=2)
        verifier = Verifier(reference, model.task, split)
        (plain_cast,) = verifier.evaluations_of(
            [search.plain_cast], stage_progress(progress, 0, 0.1, "Trying a plain cast")
        )
        plain_cast = plain_cast.part(verifier.searched)
        budget = budget_options.for_output(plain_cast.outcome().extent)

        fixes: list[VerifiedFix] = []
        about_reference = doubt = ""
        for proposals in search.rounds(plain_cast, budget):
            if search.overflow_in_reference:
                about_reference, doubt = _second_opinion(verifier, search.overflow_in_reference)
            tried = [verified.fix.precision for verified in fixes]
            new = [proposal for proposal in proposals if proposal.precision not in tried]
            fixes += verifier.verify(
                new, search, budget, doubt, stage_progress(progress, 0.8, 1, "Verifying the fixes")
            )
            if any(verified.fix.met for verified in fixes):
                break

    evidence = [
        about_reference,
        "" if doubt else _why_none(format, fixes, search),
        _what_was_checked(split, fixes[0]),
        f"Run {reference.describe_run(search.plain_cast)}.",
        *model.notes,
        *fixes[0].searched.extent.notes,
    ]
    return Plan(
        source=model.label,
        format=format,
        max_kl=budget.max_kl,
        min_sqnr_db=budget.min_sqnr_db,
        fp32_bytes=search.fp32_bytes,
        fixes=ranked(fixes, format),
        evidence=" ".join(filter(None, evidence)),
    )


def _search_for(model: BackendModel, format: str, progress: Progress) -> FixSearch:
    """A module is fixed by its submodules, and a graph by its nodes, so each has a search of its own."""
    if isinstance(model, TorchModel):
        return ModuleSearch(model, format, progress)
    if not model.is_graph:
        raise NumstabError("A plan needs a torch module or an ONNX graph.")
    from numstab_core.analyses.plan.onnx.graph_search import GraphSearch  # these need the onnx extra
    from numstab_core.backends.onnx.onnx_model import OnnxModel

    assert isinstance(model, OnnxModel)
    return GraphSearch(model, format, progress)


def _second_opinion(verifier: Verifier, overflow: Site) -> tuple[str, str]:
    """Switch to fp64, as fp32 overflows. Returns a sentence for the evidence, and the doubt that remains, if any."""
    try:
        verifier.use_float64()
    except NumstabError as error:
        finding = doubt_about_reference(overflow, error)
        return f"{finding.message} {finding.advice}", "It is unverified, as the fp32 reference overflows."
    return f"{overflow} overflows in fp32 too, so the fixes were verified against fp64.", ""


def _why_none(format: str, fixes: Sequence[VerifiedFix], search: FixSearch) -> str:
    """Why no fix in the format that was asked for meets the budget. It is empty if one does."""
    in_format = [verified for verified in fixes if verified.fix.format == format]
    if any(verified.fix.met for verified in in_format):
        return ""
    if any(verified.failed_only_held_out for verified in in_format):
        return f"In {format}, what passed the search failed on the held-out inputs. Give more inputs like those."
    return (
        f"In {format}, {search.why_none or 'none of the fixes that were tried passes on all of the searched inputs'}."
    )


def _what_was_checked(split: Split, fix: VerifiedFix) -> str:
    def size(batches: Sequence[Any], outcome: Outcome) -> str:
        return f"{len(batches):,} {'batches' if len(batches) > 1 else 'batch'} ({outcome.extent})"

    searched = size(split.seen, fix.searched)
    if fix.held_out is None:
        return f"With just {searched}, nothing was held out, so the fix may fail on other inputs. Give several."
    checked = f"Searched on {searched}, and verified on another {size(split.held_out, fix.held_out)}."
    if len(split.held_out) < _ENOUGH_HELD_OUT:
        return f"{checked} With so few held out, the fix may fail on the next input. Give more before you rely on it."
    return checked
