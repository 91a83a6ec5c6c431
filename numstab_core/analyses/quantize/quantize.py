"""Finds the best mix for a budget, writes it, and holds the folder to what was measured. See docs/quantising.md."""

import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numstab_core.analyses.defaults import USUAL_FORMATS
from numstab_core.analyses.quantize.model_card import write_card
from numstab_core.analyses.quantize.quantisation import HeldOut, Quantisation
from numstab_core.analyses.quantize.quantize_options import Budget, Settings, budget_of, settings_of
from numstab_core.analyses.quantize.quantizer import Quantizer, harm_of
from numstab_core.analyses.quantize.scores import LayerScores
from numstab_core.analyses.trace.calibration import patterns_in
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import CPU, RunOptions
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, part_of, silent
from numstab_core.base.saving import writing
from numstab_core.engine.precision import LayerFormats
from numstab_core.engine.quantised_layers import Layer
from numstab_core.exporters.compressed_tensors.writable_formats import check_libraries
from numstab_core.exporters.safetensors_files import sentences
from numstab_core.files.sources.onnx_files import is_graph
from numstab_core.files.writers import destination as output
from numstab_core.files.writers.carrying import Notes
from numstab_core.models.inputs.prompt import InputOptions, Place
from numstab_core.models.sources.open_model import resolve
from numstab_core.models.sources.subject import Subject
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.results.outcome import Outcome
from numstab_core.results.verdicts import Thresholds
from numstab_core.rules.outputs import OUTPUT, Output, too_little_data
from numstab_core.tensors.converting.mix_search import Mix

QUANTISING = RunOptions(candidates=0)
_MOST_TRIES = 4  # mixes that are measured for one aim
_AIMS = (0.98, 0.85, 0.6)  # shares of a KL budget. The next is taken if the loaded folder misses what the mix met.
_NEAR_ENOUGH = 0.85  # of the aim
_AGREES = 1.5  # a folder's harm is within this factor of the mix's. Rounding in 16 bits alone moves it by a tenth.
_UNSEEN_HARM = 1e-6


def quantize(
    model: Any,
    destination: str | os.PathLike[str],
    formats: str | Sequence[str] = USUAL_FORMATS,
    *,
    bits: float | None = None,
    size: float | str | None = None,
    max_kl: float | None = None,
    activations: str | None = None,
    rounding: str = "gptq",
    keep: str | Sequence[str] = (),
    inputs: Any = None,
    data: Place | Sequence[Place] | None = None,
    output_kind: str | None = None,
    progress: Progress = silent,
) -> Quantisation:
    """Write the best mix of `formats` for one budget to a new folder, which from_pretrained loads.

    `model` is a Hugging Face id, folder or model. `inputs` are texts or batches, and `data` a file or a folder of them.
    The budget is `bits` for each quantised weight, a `size` such as "4GB", or `max_kl` on held-out inputs. One format
    needs none. `activations` and `keep` are as for `trace`.

        result = quantize("my-model", "my-model-4bit", "int4:group64,int8:channel", bits=5, data="prompts.txt")
        print(result.held_out.kl, result.met)

    Raises NumstabError, and writes nothing, if no mix fits the size, or the folder computes something else.
    """
    settings = settings_of(formats, activations, rounding, patterns_in(keep))
    budget = budget_of(bits, size, max_kl, settings)
    return quantise_model(model, destination, settings, budget, inputs, data, output_kind, progress)


def quantise_model(
    model: Any,
    destination: str | os.PathLike[str],
    settings: Settings,
    budget: Budget,
    inputs: Any = None,
    data: Place | Sequence[Place] | None = None,
    output_kind: str | None = None,
    progress: Progress = silent,
    announce: Callable[[str], None] = lambda note: None,
) -> Quantisation:
    """`announce` is told, before the work, what must stay unquantised."""
    path = output.absolute(destination)
    if output.is_one_file(path) or is_graph(path):
        raise NumstabError(f"A quantised model is a folder, with its config. {path.name} is the name of a file.")
    output.check_free(path)
    check_libraries()
    subject = resolve(
        model, InputOptions(inputs, apart=True, data=data), OutputOptions(output_kind), QUANTISING, progress
    )
    return quantise_subject(subject, settings, budget, path, progress, announce=announce)


@contextmanager
def _studying(subject: Subject, settings: Settings, beside: Path) -> Iterator[Quantizer]:
    check_libraries()
    with isolated(CPU), output.scratch_in(beside) as scratch:
        yield Quantizer(subject, settings, scratch)


def score_subject(subject: Subject, settings: Settings, scratch: Path, progress: Progress) -> LayerScores:
    with writing(scratch), _studying(subject, settings, scratch) as study:
        return study.scores(progress)


def quantise_subject(
    subject: Subject,
    settings: Settings,
    budget: Budget,
    destination: Path,
    progress: Progress,
    scores: LayerScores | None = None,
    announce: Callable[[str], None] = lambda note: None,
) -> Quantisation:
    """`scores` are from `score_subject`, on the same inputs."""
    with output.drafting(destination) as draft, _studying(subject, settings, draft.parent) as study:
        (scores or study.sizes()).check_reachable(settings.formats, budget)
        for note in study.notes:
            announce(note)
        if scores and settings.rounding == "gptq":
            study.sample(part_of(progress, 0, 0.5))
        scores = scores or study.scores(part_of(progress, 0, 0.5))
        if budget.max_kl and not scores.logits:
            raise NumstabError(f"The output of {subject.label} is not logits, so it has no KL. Give bits or size.")
        search = _Search(study, scores, part_of(progress, 0.5, 0.85))
        for aim in _AIMS:
            tried = search.for_kl(aim * budget.max_kl) if budget.max_kl else search.for_size(budget)
            loaded, stayed_behind = _written(draft, study, tried, part_of(progress, 0.85, 1))
            if not budget.max_kl or harm_of(loaded) <= budget.max_kl or tried.harm > aim * budget.max_kl:
                break
        result = _result(draft, destination, study, scores, tried, loaded, budget)
        write_card(draft, subject.label, result, settings, budget, scores.dtype)
    # The card gets published, so only the result names the files that stayed behind.
    return replace(result, notes=(*result.notes, *sentences(stayed_behind)))


@dataclass(frozen=True)
class _Tried:
    mix: Mix  # with its estimate before any correction
    formats: dict[Layer, LayerFormats]
    outcome: Outcome

    @property
    def harm(self) -> float:
        return harm_of(self.outcome)


class _Search:
    def __init__(self, study: Quantizer, scores: LayerScores, progress: Progress) -> None:
        self._study, self._scores, self._progress = study, scores, progress
        self._search, self._tried = scores.search(study.settings.formats), dict[bytes, _Tried]()

    def _try(self, mix: Mix) -> _Tried:
        if (key := mix.choice.tobytes()) not in self._tried:
            stage = part_of(self._progress, 1 - 0.3 ** len(self._tried), 1 - 0.3 ** (len(self._tried) + 1))
            formats = self._study.rounded(mix.formats, stage)
            stage(1, "Measuring the mix on held-out inputs")
            self._tried[key] = _Tried(mix, formats, self._study.measure(formats))
        return self._tried[key]

    def for_size(self, budget: Budget) -> _Tried:
        return self._try(self._scores.within(self._search, budget))

    def for_kl(self, aim: float) -> _Tried:
        """The smallest mix that was measured to be within it, or else the most exact. Each corrects the estimates."""
        correction, floor = 1.0, self._scores.floor
        for number in range(_MOST_TRIES):
            tried = self._try(self._search.within_error(floor + 0.95**number * (aim - floor) / correction))
            if _NEAR_ENOUGH * aim <= tried.harm <= aim:
                break
            correction = min(self._scores.correction(tried.mix.error, tried.harm), 1e6)
        while not (within := [each for each in self._tried.values() if each.harm <= aim]):
            closest = min(self._tried.values(), key=lambda each: each.mix.error)
            if (
                self._try(self._search.within_error(floor + (closest.mix.error - floor) / 2)).mix.error
                >= closest.mix.error
            ):
                return min(self._tried.values(), key=lambda each: each.harm)
        return min(within, key=lambda each: each.mix.bytes)


def _written(draft: Path, study: Quantizer, tried: _Tried, progress: Progress) -> tuple[Outcome, Notes]:
    """Write a mix. Returns what the folder computes once it is loaded, and notes on the files that stayed behind."""
    from numstab_core.exporters.compressed_tensors.folder_loader import (
        outcome_of_folder,  # these need the quantize extra
    )
    from numstab_core.exporters.compressed_tensors.folder_writer import write_model

    if not tried.formats:
        raise NumstabError("Nothing was written, since the best mix for this budget leaves every layer as it is.")
    if not tried.outcome.scored:
        raise NumstabError(f"Nothing was written, since this mix gives {tried.outcome.status.summary}.")
    shutil.rmtree(draft)
    draft.mkdir()
    others = study.contents.others(tried.formats)
    stayed_behind = write_model(draft, study.contents, tried.formats, others, part_of(progress, 0, 0.4))
    progress(0.4, "Loading the folder with from_pretrained, and measuring it")
    loaded = outcome_of_folder(draft, study.contents, study.held_out, study.subject.task, study.rest)
    errors = (outcome.errors.get("kl", 0) for outcome in (loaded, tried.outcome))
    if not harm_of(loaded) <= _AGREES * tried.harm + 3 * math.hypot(*errors) + _UNSEEN_HARM:
        found = HeldOut.of(loaded) if loaded.scored else loaded.status.summary
        raise NumstabError(
            f"Nothing was written, since transformers computes something else with this model quantised: it has "
            f"{found}, where the mix has {HeldOut.of(tried.outcome)}."
        )
    return loaded, stayed_behind


def _result(
    draft: Path,
    destination: Path,
    study: Quantizer,
    scores: LayerScores,
    tried: _Tried,
    loaded: Outcome,
    budget: Budget,
) -> Quantisation:
    from numstab_core.exporters.compressed_tensors.folder_writer import weight_bytes

    judged, size = Output(loaded, Thresholds(), ""), weight_bytes(draft)
    formats = {layer.name: scores.dtype for layers in study.groups.values() for layer in layers}
    formats |= {layer.name: own.weights.format for layer, own in tried.formats.items() if own.weights}
    met = (
        harm_of(loaded) <= budget.max_kl
        if budget.max_kl
        else size <= budget.size
        if budget.size
        else tried.mix.met or not budget.bits
    )
    notes = [*scores.notes, *(f"More data could change the verdict: {reason}." for reason in too_little_data(judged))]
    if not met and budget.max_kl and scores.floor > budget.max_kl / 2:
        notes.append(f"Computing in {scores.dtype}, with nothing quantised, already costs a KL of {scores.floor:.2g}.")
    figures = size, scores.bits_of(tried.mix.bytes), formats, HeldOut.of(loaded), bool(met)
    return Quantisation(str(destination), *figures, OUTPUT.verdict(judged).value, tried.mix.error, tuple(notes))
