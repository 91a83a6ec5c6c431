"""Measures each pair of modules in as few runs as it takes to tell mathematics from rounding."""

from collections.abc import Mapping
from dataclasses import replace

from numstab_core.analyses.diff.diff_result import Explanation
from numstab_core.analyses.diff.model_pair import ModelPair
from numstab_core.analyses.diff.modules.hooked_model import HookedModel
from numstab_core.analyses.diff.modules.module_faults import ModuleIsolation
from numstab_core.analyses.diff.modules.module_rows import ModuleMeasurements, call_name, judge_modules
from numstab_core.analyses.diff.modules.quantised_weights import gradients_of_modules
from numstab_core.backends.torch.pairing.activation_cache import CallKey
from numstab_core.backends.torch.pairing.activation_patching import ModulePair, Partners
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.phrases import counted, listed
from numstab_core.engine.judging.judgement import Judgement
from numstab_core.engine.precision import IN_FP32, expand_recipe
from numstab_core.engine.quantising.schemes import activations_name
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.measures import plain_rounding_db
from numstab_core.numerics.scaled.targets import parse_target
from numstab_core.results.details import Unmatched
from numstab_core.results.skipped import Skipped
from numstab_core.results.vocabulary import Recipe
from numstab_core.results.wording import verb_for_count
from numstab_core.rules import ports


def compare_modules(
    model: LoadedModel, pair: ModelPair, judgement: Judgement, batch_index: int, renames: Mapping[str, str]
) -> Explanation:
    """Give each of the candidate's modules what its partner got in the reference, and see what it makes of that."""
    comparison = _Comparison(pair, model.batches[batch_index], model.task)
    unread: tuple[Skipped, ...] = ()
    try:
        comparison.measure(renames)
    except NumstabError:
        raise
    except Exception as error:  # a port can raise anything. What could not be told is unknown, and so never fine.
        unread = (Skipped("Each module by itself", f"running it raised {one_line(error).rstrip('.')}", unread=1),)
    rows, findings = judge_modules(comparison.measured, pair.precision.narrow, pair.format, judgement.output_severity)

    which = f"input {batch_index + 1:,}"
    if len(model.batches) > 1:
        which += f", the worst of {len(model.batches):,}"
    compared = (
        f"{counted(len(rows), 'pair')} of modules {verb_for_count(len(rows), 'was', 'were')} compared on {which}. "
        "Each module was given what its partner got in the reference."
    )
    evidence = (_how_it_ran(pair), compared)
    return Explanation(rows, findings, evidence, unread, comparison.measured.unmatched, has_failed=bool(unread))


def _how_it_ran(pair: ModelPair) -> str:
    format = pair.precision.format
    if not pair.candidate.quantised_in:
        return f"The candidate ran in {format}."
    declared = {layer.inputs.format for layer in pair.precision.layers.values() if layer.inputs}
    names = sorted(activations_name(parse_target(name)) for name in declared)
    activations = f"the activations in {listed(names)} that it declares" if names else "unquantised activations"
    if pair.candidate.gguf:
        activations = (
            "its own settings, and with activations rounded as llama.cpp's CPU kernels do. llama.cpp was not run"
        )
    weights = listed(pair.candidate.quantised_in)
    return f"The candidate's {weights} weights were dequantised and run in {format}, with {activations}."


class _Comparison:
    """Fills `measured` stage by stage, so that what was found before a failure is kept."""

    def __init__(self, pair: ModelPair, batch: Batch, task: Task) -> None:
        assert isinstance(pair.reference, TorchModel)
        assert isinstance(pair.candidate.executable, TorchModel)
        self.measured = ModuleMeasurements()
        self._pair = pair
        self._reference = pair.reference
        self._candidate = pair.candidate.executable
        self._batch = batch
        self._task = task

    def measure(self, renames: Mapping[str, str]) -> None:
        pair = self._pair
        format = pair.precision.narrow
        reference = HookedModel.of(self._reference.under(IN_FP32), self._batch)
        reference = replace(reference, held_in=self._reference.wide_dtype)
        candidate = HookedModel.of(self._candidate.under(pair.precision), self._batch, pair.mode)

        # First both sides in fp32, where any difference is mathematics.
        isolation = ModuleIsolation(reference, candidate, renames, pair.candidate.weight_formats)
        faults = {fault.pairing.ours.key: fault for fault in isolation.faults()}
        cancelling = {name for name, _ in isolation.right_as_a_whole}
        candidate_partners = isolation.outside(cancelling, isolation.partners)
        reference_partners = isolation.outside(cancelling, isolation.with_itself)
        wide = {key: pairing for key, pairing in isolation.pairings.items() if key[0] in reference_partners.known}
        self.measured = ModuleMeasurements(wide | isolation.right_as_a_whole, faults, unmatched=_unmatched(isolation))

        # Then the candidate as it really runs.
        if pair.candidate.quantised_in:
            gradients = gradients_of_modules(self._reference, self._batch, self._task)
            partners = isolation.outside(isolation.accounted.folded, candidate_partners)
            as_it_is = isolation.run_patched(candidate, partners, gradient_of=gradients).pairings
            self.measured = replace(self.measured, as_it_is=as_it_is)
            return
        if format is FP32 and not isolation.has_narrowed:
            return
        as_it_is = isolation.run_patched(candidate, candidate_partners).pairings
        self.measured = replace(self.measured, as_it_is=as_it_is)

        # Where a module loses more than a few roundings explain, see whether the reference's would too.
        limit = min(plain_rounding_db(format), ports.FLOOR_DB) - ports.FEW_ROUNDINGS_MARGIN_DB
        lossy = {
            key: pairing for key, pairing in as_it_is.items() if pairing.worst.sqnr_db < limit and key not in faults
        }
        if lossy:
            narrow_reference = reference if format is FP32 else self._reference_in_the_format()
            narrow_reference = replace(narrow_reference, autocast=isolation.autocast, held_in=None)
            floors = _floors(isolation, narrow_reference, reference_partners, lossy)
            self.measured = replace(self.measured, reference_as_narrow=floors)

    def _reference_in_the_format(self) -> HookedModel:
        precision = self._pair.precision
        was_loaded = precision.recipe == Recipe.LOAD and not precision.keeps_own_types
        recipe = Recipe.LOAD if was_loaded and Recipe.LOAD in self._reference.recipes else Recipe.CAST
        return HookedModel.of(self._reference.under(expand_recipe(recipe, precision.format)), self._batch)


def _floors(
    isolation: ModuleIsolation, narrow_reference: HookedModel, partners: Partners, lossy: dict[CallKey, ModulePair]
) -> dict[CallKey, ModulePair]:
    """How the reference fares in those modules. The worst of each class stands for the rest, unless it does better."""
    best_first = sorted(lossy, key=lambda key: -lossy[key].worst.sqnr_db)
    worst_of_each_class = list({lossy[key].module_class: key for key in best_first}.values())
    pairings = isolation.run_patched(narrow_reference, partners, until=worst_of_each_class).pairings
    floors = {key: pairings[key] for key in worst_of_each_class if key in pairings}
    if any(floor.worst.sqnr_db - lossy[key].worst.sqnr_db > ports.ONE_BIT_MARGIN_DB for key, floor in floors.items()):
        return isolation.run_patched(narrow_reference, partners, until=lossy).pairings
    return floors


def _unmatched(isolation: ModuleIsolation) -> list[Unmatched]:
    """The modules on either side that have no partner."""
    paired = {pairing.theirs[0] for pairing in isolation.pairings.values()}
    only_in_reference = [
        call_name(key)
        for key, call in isolation.activations.recorded.items()
        if key[0] and call.results and key not in isolation.pairings
    ]
    only_in_candidate = [name for name in isolation.candidate_calls if name and name not in paired]
    return [
        *(Unmatched(name, "only in the reference") for name in only_in_reference),
        *(Unmatched(name, "only in the candidate") for name in only_in_candidate),
    ]
