"""Runs two models on the same inputs: a verdict from their outputs, and each module that is to blame."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from numstab_core.analyses.diff.diff_options import DiffOptions, check_diff_options
from numstab_core.analyses.diff.diff_result import Explanation, diff_result
from numstab_core.analyses.diff.model_pair import ModelPair, pair_up
from numstab_core.analyses.diff.modules.module_comparison import compare_modules
from numstab_core.analyses.diff.modules.rescaled_weights import rescaled_weights
from numstab_core.analyses.diff.sampler_gap import sampler_gap
from numstab_core.analyses.diff.several_candidates import rank
from numstab_core.analyses.trace.as_served import Serving, server_formats
from numstab_core.backends.torch.devices import CPU, parse_device
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.pairing.cached_decoding import run_cached
from numstab_core.backends.torch.precision.hugging_face import is_pretrained, transformers_silenced
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, silent, stage_progress
from numstab_core.base.settings import with_changes
from numstab_core.engine.evaluate import Evaluation, evaluate
from numstab_core.engine.judge import judge
from numstab_core.engine.judging.judgement import Judgement
from numstab_core.models.inputs.prompt import DataPath, InputOptions
from numstab_core.models.sources.candidate_models import open_candidate
from numstab_core.models.sources.cluster_workers import Sides, workers_for
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.models.sources.open_model import open_model
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.numerics.formats import FORMATS, FP32, MODEL_FORMATS
from numstab_core.results.ranking import Ranking
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Severity
from numstab_core.tensors.comparing.matching import parse_map

DIFF_RUN_OPTIONS = RunOptions()


def diff(
    reference: Any,
    candidate: Any = None,
    inputs: Any = None,
    *,
    format: str | None = None,
    map: Mapping[str, str] | Iterable[str] | None = None,
    itself: str | None = None,
    runtime: str | None = None,
    data: DataPath | Sequence[DataPath] | None = None,
    input_size: int | None = None,
    output_kind: str | None = None,
    device: str | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
    **thresholds: float,
) -> Run | Ranking:
    """Run two models on the same inputs, and name each module of the candidate that computes something else.

    `reference` and its inputs are as for `trace`. `candidate` is such a model too, or a quantised checkpoint. It runs
    in its own types, or in `format`. `map` replaces parts of either side's module names. Without a candidate, `itself`
    runs the reference with another "attention" kernel, "batched" with padding, or "cached". A candidate from files
    runs with its own tokenizer, chat template, processor and pooling.
    Either side may be an .onnx file. `device`, `scheduler` and `thresholds` are as for `trace`.

    A GGUF file runs by its own settings: in torch, or with the `runtime` "llama.cpp" in the real thing. A list of
    candidates gives a Ranking, and the reference runs once for all of them.

        run = diff(model, port, torch.randn(8, 16))
        print(run.verdict, run.details["first_divergence"])
    """
    candidate_format = check_diff_options(candidate is not None, itself, format, runtime)
    renames = parse_map(map)
    limits = with_changes(Thresholds(), thresholds)
    input_options = InputOptions(inputs, data=data, input_size=input_size)
    is_ranking = isinstance(candidate, list | tuple)
    sources = [ModelSource.of(each) for each in (candidate if is_ranking else [candidate]) if each is not None]
    for source in sources if scheduler else ():
        source.check_workers_can_open()
    run_options = replace(DIFF_RUN_OPTIONS, scheduler=scheduler).for_device(device)
    model = open_model(ModelSource.of(reference), input_options, OutputOptions(output_kind), run_options, progress)
    options = DiffOptions(candidate_format, renames, limits, runtime, itself, device)
    if is_ranking:
        return diff_several(model, sources, options, progress)
    return diff_one(model, options, next(iter(sources), None), progress)


def diff_several(
    model: LoadedModel, candidates: Sequence[ModelSource], options: DiffOptions, progress: Progress
) -> Ranking:
    """Rank the candidates. `options.runtime` runs those that are GGUF files, and the others run as without it."""
    if not candidates:
        raise NumstabError("The list of candidates is empty.")

    def diff_candidate(source: ModelSource, stage: Progress) -> Run:
        return _diff_pair(_open_pair(model, source, options, stage), source, options, stage)

    return rank(model, candidates, diff_candidate, DIFF_RUN_OPTIONS.for_device(options.device), progress)


def diff_one(model: LoadedModel, options: DiffOptions, source: ModelSource | None, progress: Progress) -> Run:
    """Open the only candidate, and judge it against the model. Without one, the model is run in another way."""
    pair = _open_pair(model, source, options, progress)
    if options.runtime and not pair.candidate.gguf:
        raise NumstabError(f"{options.runtime} runs GGUF files, and {pair.candidate.label} is not one.")
    return _diff_pair(pair, source, options, progress)


def _open_pair(model: LoadedModel, source: ModelSource | None, options: DiffOptions, progress: Progress) -> ModelPair:
    candidate = open_candidate(source, model, progress, options.runtime) if source else None
    pair = pair_up(model, candidate, options.itself, options.format)
    return pair.prepared(DIFF_RUN_OPTIONS.for_device(options.device)) if options.device else pair


def _sides_on_a_worker(source: ModelSource | None, options: DiffOptions, model: LoadedModel) -> Sides:
    pair = _open_pair(model, source, options, silent)
    return Sides(pair.model, lambda precision: pair.running_candidate(), pair.own_files.align)


def _evaluated(pair: ModelPair, source: ModelSource | None, options: DiffOptions, progress: Progress) -> Evaluation:
    """Run both models on every input, here or on the cluster, and score the candidate."""
    model = pair.model

    def report(evaluations: list[Evaluation]) -> None:
        done, total = len(evaluations[0].results), len(model.batches)
        progress(done / total, f"Running both on input {done:,} of {total:,}")

    with workers_for(model, partial(_sides_on_a_worker, source, options), parse_device(options.device)) as workers:
        (evaluation,) = evaluate(
            pair.reference,
            [pair.running_candidate()],
            model.task,
            model.batches,
            after_batch=report,
            align=pair.own_files.align,
            workers=workers,
        )
    return evaluation


def _serving(pair: ModelPair, source: ModelSource | None, options: DiffOptions, progress: Progress) -> Serving | None:
    """How a server runs a quantised checkpoint that is being compared in fp32, unless the user has asked for that."""
    candidate = pair.candidate.executable
    is_quantised = pair.candidate.quantised_in and not pair.candidate.gguf
    if not (is_quantised and isinstance(candidate, TorchModel)) or options.format or pair.precision.narrow is not FP32:
        return None

    def evaluated_in(name: str) -> Evaluation:
        served = replace(pair, precision=replace(candidate.usual_precision(name), layers=pair.precision.layers))
        return _evaluated(served, source, replace(options, format=FORMATS[name]), progress)

    formats = server_formats(pair.candidate.unquantised_in, pair.candidate.weight_formats.values())
    return Serving(pair.format, formats, evaluated_in, options.thresholds)


def _diff_pair(pair: ModelPair, source: ModelSource | None, options: DiffOptions, progress: Progress) -> Run:
    """Judge the candidate against the reference, and then look for the modules or nodes in which the two part."""
    model, device = pair.model, parse_device(options.device)
    with isolated(device), _without_library_warnings(pair):
        serving = _serving(pair, source, options, stage_progress(progress, 0.5, 0.6, "As it is served"))
        if serving:
            pair.reference.keep_outputs()
        evaluation = _evaluated(pair, source, options, stage_progress(progress, 0, 0.4))
        stage = stage_progress(progress, 0.4, 0.5, "Checking the range of the candidate's values")
        unread = (*model.unread, *pair.candidate.unread, *pair.own_files.comparison.unread)
        judgement = judge(evaluation, options.thresholds, unread=unread, progress=stage)
        if serving:
            judgement = serving.held_against(judgement)
        judgement = judgement.without_trace()
        if device != CPU:  # modules are compared in fp32 and fp64, many times over, on one batch
            pair = pair.prepared(DIFF_RUN_OPTIONS)
        explanation = _explain(model, pair, judgement, options.renames, progress)
        if pair.mode is run_cached and pair.format in MODEL_FORMATS and judgement.output.outcome.scored:
            progress(0.9, f"Comparing decoding with one pass, both in {pair.format}")
            explanation = replace(explanation, sampler_gap=sampler_gap(pair))
        return diff_result(model, pair, judgement, explanation)


def _without_library_warnings(pair: ModelPair) -> AbstractContextManager[None]:
    models = (pair.reference, pair.candidate.executable)
    uses_transformers = any(isinstance(model, TorchModel) and is_pretrained(model.module) for model in models)
    return transformers_silenced() if uses_transformers else nullcontext()


def _most_telling_batch(pair: ModelPair, judgement: Judgement) -> int:
    """The index of the worst batch. If a cache's output is fine, it is the longest, which crosses any window."""
    sizes = [pair.model.task.size_of(batch) for batch in pair.model.batches]
    if pair.mode is run_cached and judgement.output_severity is Severity.INFO:
        return sizes.index(max(sizes))
    if judgement.output.hidden_slice:
        return judgement.output.hidden_slice.batch
    harms = judgement.evaluation.harms()
    return max(range(len(harms)), key=lambda index: (harms[index], sizes[index]))


def _explain(
    model: LoadedModel, pair: ModelPair, judgement: Judgement, renames: Mapping[str, str], progress: Progress
) -> Explanation:
    """Compare the parts of the two models on the worst batch: their modules, or else the values of their graphs."""
    worst = _most_telling_batch(pair, judgement)
    if pair.reference.is_graph or pair.candidate.executable.is_graph:
        from numstab_core.analyses.diff.node_comparison import compare_graphs  # it needs the onnx extra

        progress(0.6, "Giving each node the reference's input")
        return compare_graphs(model, pair, judgement, worst, renames)
    if isinstance(pair.reference, TorchModel) and isinstance(pair.candidate.executable, TorchModel):
        holds = judgement.output_severity is Severity.INFO
        rescaled = rescaled_weights(pair.reference.module, pair.candidate.executable.module) if holds else []
        if rescaled:
            sentence = (
                f"The candidate is the reference with {counted(len(rescaled), 'weight')} rescaled by powers of two, "
                f"such as {rescaled[0]}. So only the outputs were compared."
            )
            return Explanation(evidence=(sentence,), compared_every_part=False)
        progress(0.6, "Giving each module the reference's input")
        return compare_modules(model, pair, judgement, worst, renames)
    how = pair.candidate.executable.describe_run(pair.precision)
    return Explanation(
        evidence=(f"The candidate ran {how}. Only the outputs were compared.",), compared_every_part=False
    )
