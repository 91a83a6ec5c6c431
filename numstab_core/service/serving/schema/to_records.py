"""Turns an answer into the records that are stored. `from_records.py` is its inverse, function for function."""

from typing import Any

import msgspec
import pandas as pd
import pyarrow as pa

from numstab_core.analyses.gradcheck.gradient_report import GradientReport, InputReport
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.analyses.quantize.scores import LayerScores
from numstab_core.analyses.stability.stability_report import StabilityReport
from numstab_core.results.outputs.outcome import OutputFigures
from numstab_core.rules.running.scan_with_output import FormatResult
from numstab_core.service import answers, requests
from numstab_core.service.serving.schema import records


def request_record(request: requests.Request) -> records.KeptRequest:
    match request:
        case requests.OpenRequest():
            return records.KeptOpen(subject=_source(request.subject), inputs=_inputs(request.inputs))
        case requests.CompareRequest():
            return records.KeptCompare(
                subject=_source(request.subject),
                candidate=_source(request.candidate),
                computed_in=request.computed_in,
                treat_as=request.treat_as,
                renames=request.renames,
            )
        case requests.DiffRequest():
            return records.KeptDiff(
                subject=_source(request.subject),
                candidate=_source(request.candidate) if request.candidate else None,
                inputs=_inputs(request.inputs),
                format=request.format,
                renames=request.renames,
                itself=request.itself,
                others=tuple(map(_source, request.others)),
                runtime=request.runtime,
            )
        case requests.TraceRequest():
            return records.KeptTrace(
                subject=_source(request.subject),
                inputs=_inputs(request.inputs),
                backward=request.backward,
                device=request.device,
            )
        case requests.PlanRequest():
            return records.KeptPlan(
                subject=_source(request.subject),
                inputs=_inputs(request.inputs),
                format=request.format,
                max_kl=request.max_kl,
                min_sqnr_db=request.min_sqnr_db,
            )
        case requests.OpenPlanRequest():
            return records.KeptOpenPlan(subject=_source(request.subject))
        case requests.StabilityRequest():
            return records.KeptStability(
                subject=_source(request.subject),
                inputs=_inputs(request.inputs),
                settings=_public_json(request.settings),
            )
        case requests.GradcheckRequest():
            return records.KeptGradcheck(
                expression=request.expression,
                inputs={name: _tensor(tensor) for name, tensor in request.inputs.items()},
                gradients={name: _gradient(tensor) for name, tensor in request.gradients.items()},
                upstream=_upload(request.upstream) if request.upstream else None,
                settings=_public_json(request.settings),
            )


def answer_record(answer: answers.Answer) -> records.KeptAnswer:
    return records.KeptAnswer(
        model=_source(answer.model) if answer.model else None,
        files=_files(answer.files),
        is_graph=answer.is_graph,
        draws=answer.draws,
        parameter_count=answer.parameter_count,
        stability=_stability_report(answer.stability) if answer.stability else None,
        gradients=_gradient_report(answer.gradients) if answer.gradients else None,
        sensitivity=_sensitivity(answer.sensitivity) if answer.sensitivity else None,
        run_error=answer.run_error,
        measured_mixes=tuple(_measured_mix(mix, figures) for mix, figures in answer.measured_mixes),
        converted=_conversion(answer.converted) if answer.converted else None,
        layer_scores=tuple(map(_layer_scores, answer.layer_scores)),
        quantised_models=tuple(map(_quantised_model, answer.quantised_models)),
        quantise_error=answer.quantise_error,
        written_fix=_written_fix(answer.written_fix) if answer.written_fix else None,
    )


def python_scalar(numpy_scalar: Any) -> Any:
    """The hook with which msgspec encodes the NumPy scalars that are among the figures."""
    return numpy_scalar.item()


def _public_json(value: object) -> records.PublicJson:
    fields: records.PublicJson = msgspec.to_builtins(value, enc_hook=python_scalar)
    return fields


def _table(frame: pd.DataFrame) -> records.ArrowTable:
    table = pa.Table.from_pandas(frame)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue().to_pybytes())


def _upload(upload: requests.Upload) -> records.KeptUpload:
    return records.KeptUpload(folder=upload.folder, names=upload.names, label=upload.label, is_folder=upload.is_folder)


def _source(source: requests.SourceSpec) -> records.KeptSource:
    return records.KeptSource(
        location=source.location,
        upload=_upload(source.upload) if source.upload else None,
        npy_format=source.npy_format,
        as_steps=source.as_steps,
    )


def _inputs(inputs: requests.InputSpec) -> records.KeptInputs:
    return records.KeptInputs(
        text=inputs.text,
        target=inputs.target,
        with_built_in=inputs.with_built_in,
        data=_upload(inputs.data) if inputs.data else None,
        output_kind=inputs.output_kind,
        axes=inputs.axes,
    )


def _tensor(tensor: requests.TensorInput) -> records.KeptTensor:
    match tensor:
        case requests.RandomTensor():
            return records.KeptRandomTensor(
                shape=tensor.shape, distribution=tensor.distribution, scale=tensor.scale, seed=tensor.seed
            )
        case requests.CheckpointTensor():
            subject = _source(tensor.subject) if tensor.subject else None
            return records.KeptCheckpointTensor(subject=subject, variant=tensor.variant, name=tensor.name)
    return _gradient(tensor)


def _gradient(tensor: requests.TypedTensor | requests.UploadedTensor) -> records.KeptGradient:
    if isinstance(tensor, requests.TypedTensor):
        return records.KeptTypedTensor(text=tensor.text)
    return records.KeptUploadedTensor(upload=_upload(tensor.upload) if tensor.upload else None, name=tensor.name)


def _files(files: answers.SourceFiles) -> records.KeptFiles:
    return records.KeptFiles(
        stamps=files.stamps,
        scanned=files.scanned,
        opened_as=files.opened_as,
        joinable=files.joinable,
        recording=files.recording,
    )


def _stability_report(report: StabilityReport) -> records.KeptStabilityReport:
    tests = {
        name: records.KeptStabilityTest(
            passed=test.passed, score=test.score, message=test.message, metrics=test.metrics
        )
        for name, test in report.tests.items()
    }
    return records.KeptStabilityReport(
        source=report.source,
        tests=tests,
        findings=tuple(map(_public_json, report.findings)),
        grid=_table(report.grid),
        layers=_table(report.layers),
        settings=_public_json(report.settings),
    )


def _gradient_report(report: GradientReport) -> records.KeptGradientReport:
    return records.KeptGradientReport(
        inputs={name: _input_report(checked) for name, checked in report.inputs.items()},
        notes=report.notes,
        settings=_public_json(report.settings),
        culprit=report.culprit,
    )


def _input_report(report: InputReport) -> records.KeptInputReport:
    return records.KeptInputReport(
        verdict=report.verdict,
        shape=report.shape,
        elements=_table(report.elements),
        notes=report.notes,
        bug=report.bug,
        step_errors=report.step_errors,
        correct_bits=report.correct_bits,
    )


def _sensitivity(results: answers.SensitivityResults) -> records.KeptSensitivity:
    return records.KeptSensitivity(
        harms=results.estimates.harms,
        logits=results.estimates.logits,
        evidence=results.estimates.evidence,
        made_up=results.estimates.made_up,
        format_results={format: _format_result(result) for format, result in results.format_results.items()},
    )


def _format_result(result: FormatResult) -> records.KeptFormatResult:
    return records.KeptFormatResult(
        score=_public_json(result.score),
        findings=tuple(map(_public_json, result.findings)),
        left_wide=result.left_wide,
    )


def _measured_mix(mix: dict[str, str], figures: OutputFigures) -> records.KeptMeasuredMix:
    return records.KeptMeasuredMix(
        mix=mix,
        sqnr_db=figures.sqnr_db,
        kl=figures.kl,
        top1=figures.top1,
        status=figures.status,
        shortfall=figures.shortfall,
    )


def _conversion(converted: answers.ConvertedCheckpoint) -> records.KeptConversion:
    return records.KeptConversion(
        variant=converted.variant, mix=converted.mix, file=_upload(converted.file), notes=converted.notes
    )


def _quantise_settings(settings: QuantizeSettings) -> records.KeptQuantiseSettings:
    return records.KeptQuantiseSettings(
        formats=settings.formats,
        activations=settings.activations,
        rounding=settings.rounding,
        keep=settings.keep,
        file_kind=settings.file_kind.value,
    )


def _layer_scores(scores: LayerScores) -> records.KeptLayerScores:
    groups = {
        name: records.KeptLayerGroup(
            weights=group.weights, sizes=group.sizes, harms=group.harms, written_as=group.written_as, times=group.times
        )
        for name, group in scores.groups.items()
    }
    return records.KeptLayerScores(
        settings=_quantise_settings(scores.settings),
        groups=groups,
        other_bytes=scores.other_bytes,
        stored_bytes=scores.stored_bytes,
        dtype=scores.dtype,
        stored_dtype=scores.stored_dtype,
        floor=scores.floor,
        logits=scores.logits,
        notes=scores.notes,
        all_weights=scores.all_weights,
        named_sizes=scores.named_sizes,
        named_times=scores.named_times,
    )


def _quantised_model(model: answers.QuantisedModel) -> records.KeptQuantisedModel:
    result = model.result
    return records.KeptQuantisedModel(
        settings=_quantise_settings(model.settings),
        budget=records.KeptBudget(
            bits=model.budget.bits,
            size=model.budget.size,
            max_kl=model.budget.max_kl,
            like=model.budget.like,
            min_sqnr_db=model.budget.min_sqnr_db,
            max_time=model.budget.max_time,
        ),
        file=_upload(model.file) if model.file else None,
        destination=result.destination,
        bytes=result.bytes,
        bits=result.bits,
        formats=result.formats,
        sqnr_db=result.held_out.sqnr_db,
        kl=result.held_out.kl,
        top1=result.held_out.top1,
        shortfall=result.held_out.shortfall,
        met=result.met,
        verdict=result.verdict,
        estimate=result.estimate,
        stored_bytes=result.stored_bytes,
        overall_bits=result.overall_bits,
        quantised_share=result.quantised_share,
        runtime=result.runtime,
        made_up=result.made_up,
        time=result.time,
        fp32_nodes=result.fp32_nodes,
        notes=result.notes,
        checks=tuple(records.KeptCheck(check.name, check.status, check.text) for check in result.checks),
    )


def _written_fix(fix: answers.WrittenFix) -> records.KeptOnnxFix:
    return records.KeptOnnxFix(fix_index=fix.fix_index, file=_upload(fix.file), verdict=fix.verdict, notes=fix.notes)
