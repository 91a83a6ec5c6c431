"""Turns stored records back into an answer. `to_records.py` is its inverse, function for function."""

import msgspec
import pandas as pd
import pyarrow as pa

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.analyses.gradcheck.gradient_report import GradientReport, InputReport
from numstab_core.analyses.gradcheck.gradient_settings import GradientSettings
from numstab_core.analyses.plan.saved_plan import Plan
from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.quantisation import Quantisation
from numstab_core.analyses.quantize.quantize_options import FileKind, QuantizeSettings
from numstab_core.analyses.quantize.scores import LayerGroup, LayerScores
from numstab_core.analyses.stability.stability_report import LayerFinding, StabilityReport, TestResult
from numstab_core.numerics.scaled.targets import GGML_FORMATS
from numstab_core.results.checks import Check
from numstab_core.results.details import OutputScore
from numstab_core.results.outputs.outcome import OutputFigures
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Finding
from numstab_core.rules.running.scan_with_output import FormatResult
from numstab_core.service import answers, requests
from numstab_core.service.serving.schema import records
from numstab_core.tensors.converting.tradeoffs import Sensitivity


def request_from(record: records.KeptRequest) -> requests.Request:
    match record:
        case records.KeptOpen():
            return requests.OpenRequest(subject=_source(record.subject), inputs=_inputs(record.inputs))
        case records.KeptCompare():
            return requests.CompareRequest(
                subject=_source(record.subject),
                candidate=_source(record.candidate),
                computed_in=record.computed_in,
                treat_as=record.treat_as,
                renames=record.renames,
            )
        case records.KeptDiff():
            return requests.DiffRequest(
                subject=_source(record.subject),
                candidate=_source(record.candidate) if record.candidate else None,
                inputs=_inputs(record.inputs),
                format=record.format,
                renames=record.renames,
                itself=record.itself,
                others=tuple(map(_source, record.others)),
                runtime=record.runtime,
            )
        case records.KeptTrace():
            return requests.TraceRequest(
                subject=_source(record.subject),
                inputs=_inputs(record.inputs),
                backward=record.backward,
                device=record.device,
            )
        case records.KeptPlan():
            return requests.PlanRequest(
                subject=_source(record.subject),
                inputs=_inputs(record.inputs),
                format=record.format,
                max_kl=record.max_kl,
                min_sqnr_db=record.min_sqnr_db,
            )
        case records.KeptOpenPlan():
            return requests.OpenPlanRequest(subject=_source(record.subject))
        case records.KeptStability():
            return requests.StabilityRequest(
                subject=_source(record.subject),
                inputs=_inputs(record.inputs),
                settings=msgspec.convert(record.settings, StabilitySettings),
            )
        case records.KeptGradcheck():
            return requests.GradcheckRequest(
                expression=record.expression,
                inputs={name: _tensor(tensor) for name, tensor in record.inputs.items()},
                gradients={name: _gradient(tensor) for name, tensor in record.gradients.items()},
                upstream=_upload(record.upstream) if record.upstream else None,
                settings=msgspec.convert(record.settings, GradientSettings),
            )


def answer_from(
    card: records.KeptCard, record: records.KeptAnswer, runs: dict[str, Run], plan: Plan | None
) -> answers.Answer:
    return answers.Answer(
        request=request_from(card.request),
        subject=card.subject,
        token=card.token,
        runs=runs,
        plan=plan,
        model=_source(record.model) if record.model else None,
        files=_files(record.files),
        is_graph=record.is_graph,
        draws=record.draws,
        parameter_count=record.parameter_count,
        stability=_stability_report(record.stability) if record.stability else None,
        gradients=_gradient_report(record.gradients) if record.gradients else None,
        sensitivity=_sensitivity(record.sensitivity) if record.sensitivity else None,
        run_error=record.run_error,
        measured_mixes=tuple(map(_measured_mix, record.measured_mixes)),
        converted=_conversion(record.converted) if record.converted else None,
        layer_scores=tuple(map(_layer_scores, record.layer_scores)),
        quantised_models=tuple(map(_quantised_model, record.quantised_models)),
        quantise_error=record.quantise_error,
        written_fix=_written_fix(record.written_fix) if record.written_fix else None,
    )


def _table(content: records.ArrowTable) -> pd.DataFrame:
    frame: pd.DataFrame = pa.ipc.open_stream(content).read_pandas()
    return frame


def _upload(record: records.KeptUpload) -> requests.Upload:
    return requests.Upload(folder=record.folder, names=record.names, label=record.label, is_folder=record.is_folder)


def _source(record: records.KeptSource) -> requests.SourceSpec:
    return requests.SourceSpec(
        location=record.location,
        upload=_upload(record.upload) if record.upload else None,
        npy_format=record.npy_format,
        as_steps=record.as_steps,
    )


def _inputs(record: records.KeptInputs) -> requests.InputSpec:
    return requests.InputSpec(
        text=record.text,
        target=record.target,
        with_built_in=record.with_built_in,
        data=_upload(record.data) if record.data else None,
        output_kind=record.output_kind,
        axes=record.axes,
    )


def _tensor(record: records.KeptTensor) -> requests.TensorInput:
    match record:
        case records.KeptRandomTensor():
            return requests.RandomTensor(
                shape=record.shape, distribution=record.distribution, scale=record.scale, seed=record.seed
            )
        case records.KeptCheckpointTensor():
            subject = _source(record.subject) if record.subject else None
            return requests.CheckpointTensor(subject=subject, variant=record.variant, name=record.name)
    return _gradient(record)


def _gradient(record: records.KeptGradient) -> requests.TypedTensor | requests.UploadedTensor:
    if isinstance(record, records.KeptTypedTensor):
        return requests.TypedTensor(text=record.text)
    return requests.UploadedTensor(upload=_upload(record.upload) if record.upload else None, name=record.name)


def _files(record: records.KeptFiles) -> answers.SourceFiles:
    return answers.SourceFiles(
        stamps=record.stamps,
        scanned=record.scanned,
        opened_as=record.opened_as,
        joinable=record.joinable,
        recording=record.recording,
    )


def _stability_report(record: records.KeptStabilityReport) -> StabilityReport:
    tests = {
        name: TestResult(passed=test.passed, score=test.score, message=test.message, metrics=test.metrics)
        for name, test in record.tests.items()
    }
    return StabilityReport(
        source=record.source,
        tests=tests,
        findings=msgspec.convert(record.findings, tuple[LayerFinding, ...]),
        grid=_table(record.grid),
        layers=_table(record.layers),
        settings=msgspec.convert(record.settings, StabilitySettings),
    )


def _gradient_report(record: records.KeptGradientReport) -> GradientReport:
    return GradientReport(
        inputs={name: _input_report(checked) for name, checked in record.inputs.items()},
        notes=record.notes,
        settings=msgspec.convert(record.settings, GradientSettings),
        culprit=record.culprit,
    )


def _input_report(record: records.KeptInputReport) -> InputReport:
    return InputReport(
        verdict=record.verdict,
        shape=record.shape,
        elements=_table(record.elements),
        notes=record.notes,
        bug=record.bug,
        step_errors=record.step_errors,
        correct_bits=record.correct_bits,
    )


def _sensitivity(record: records.KeptSensitivity) -> answers.SensitivityResults:
    return answers.SensitivityResults(
        estimates=Sensitivity(
            harms=record.harms, logits=record.logits, evidence=record.evidence, made_up=record.made_up
        ),
        format_results={format: _format_result(result) for format, result in record.format_results.items()},
    )


def _format_result(record: records.KeptFormatResult) -> FormatResult:
    return FormatResult(
        score=msgspec.convert(record.score, OutputScore),
        findings=msgspec.convert(record.findings, tuple[Finding, ...]),
        left_wide=record.left_wide,
    )


def _measured_mix(record: records.KeptMeasuredMix) -> tuple[dict[str, str], OutputFigures]:
    figures = OutputFigures(
        sqnr_db=record.sqnr_db,
        kl=record.kl,
        top1=record.top1,
        status=record.status,
        shortfall=record.shortfall,
    )
    return record.mix, figures


def _conversion(record: records.KeptConversion) -> answers.ConvertedCheckpoint:
    return answers.ConvertedCheckpoint(
        variant=record.variant, mix=record.mix, file=_upload(record.file), notes=record.notes
    )


def _quantise_settings(record: records.KeptQuantiseSettings) -> QuantizeSettings:
    implied_kind = FileKind.FOLDER if GGML_FORMATS.keys().isdisjoint(record.formats) else FileKind.GGUF
    return QuantizeSettings(
        formats=record.formats,
        activations=record.activations,
        rounding=record.rounding,
        keep=record.keep,
        file_kind=FileKind(record.file_kind or implied_kind),
    )


def _layer_scores(record: records.KeptLayerScores) -> LayerScores:
    groups = {
        name: LayerGroup(
            weights=group.weights, sizes=group.sizes, harms=group.harms, written_as=group.written_as, times=group.times
        )
        for name, group in record.groups.items()
    }
    return LayerScores(
        settings=_quantise_settings(record.settings),
        groups=groups,
        other_bytes=record.other_bytes,
        stored_bytes=record.stored_bytes,
        dtype=record.dtype,
        stored_dtype=record.stored_dtype,
        floor=record.floor,
        logits=record.logits,
        notes=record.notes,
        all_weights=record.all_weights,
        named_sizes=record.named_sizes,
        named_times=record.named_times,
    )


def _quantised_model(record: records.KeptQuantisedModel) -> answers.QuantisedModel:
    result = Quantisation(
        destination=record.destination,
        bytes=record.bytes,
        bits=record.bits,
        formats=record.formats,
        held_out=OutputFigures(record.sqnr_db, record.kl, record.top1, shortfall=record.shortfall),
        met=record.met,
        verdict=record.verdict,
        estimate=record.estimate,
        stored_bytes=record.stored_bytes,
        overall_bits=record.overall_bits,
        quantised_share=record.quantised_share,
        runtime=record.runtime,
        made_up=record.made_up,
        time=record.time,
        fp32_nodes=record.fp32_nodes,
        checks=tuple(Check(check.name, check.status, check.text) for check in record.checks),
        notes=record.notes,
    )
    return answers.QuantisedModel(
        settings=_quantise_settings(record.settings),
        budget=Budget(
            bits=record.budget.bits,
            size=record.budget.size,
            max_kl=record.budget.max_kl,
            like=record.budget.like,
            min_sqnr_db=record.budget.min_sqnr_db,
            max_time=record.budget.max_time,
        ),
        result=result,
        file=_upload(record.file) if record.file else None,
    )


def _written_fix(record: records.KeptOnnxFix) -> answers.WrittenFix:
    return answers.WrittenFix(
        fix_index=record.fix_index, file=_upload(record.file), verdict=record.verdict, notes=record.notes
    )
