"""The commands that run a model."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from numstab_core.analyses.defaults import MAX_KL, MIN_SQNR_DB, StabilitySettings
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import silent
from numstab_core.base.saving import check_can_save
from numstab_core.cli.console import (
    FailOn,
    FailOnOption,
    JsonOption,
    OutputOption,
    VerboseOption,
    exit_for,
    report,
    working,
)
from numstab_core.cli.tensor_commands import SchedulerOption
from numstab_core.cli.threshold_options import (
    HeadroomOption,
    RiskyKlOption,
    RiskySqnrOption,
    UnsafeKlOption,
    UnsafeSqnrOption,
    thresholds_given,
)
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Verdict

ModelArgument = Annotated[
    str, typer.Argument(help="A Hugging Face id or folder, an .onnx or .pt2 file, or file.py:function.")
]
TextOption = Annotated[list[str] | None, typer.Option(help="The input. Give it again for a padded batch.")]
TargetOption = Annotated[str | None, typer.Option(help="A seq2seq model's expected output. By default its own.")]
ImageOption = Annotated[Path | None, typer.Option(help="A vision model's input: an image or a tensor file.")]
DataOption = Annotated[
    list[Path] | None, typer.Option(metavar="FILE|FOLDER", help="Your own prompts, images, audio or named arrays.")
]
DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default, the worse of the two.")]
InputSizeOption = Annotated[
    int | None, typer.Option(metavar="N", help="The tokens, pixels on a side or seconds of the largest built-in input.")
]
ActivationsOption = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="Round the layers' inputs too, as in int8:token or fp8:tensor.")
]
KeepOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Layers to leave unquantised. A leading ! includes them instead."),
]
OutputKindOption = Annotated[
    str | None,
    typer.Option(help="What the output is: logits, values, embeddings or scores. By default it is inferred."),
]


def trace(
    model: ModelArgument,
    format: Annotated[
        str, typer.Option(help="fp16 or bf16; a format for weights, such as int4:group64; or a scheme, such as W4A16.")
    ] = "fp16",
    recipe: Annotated[str, typer.Option(help="For fp16 and bf16: cast, autocast or load.")] = "cast",
    activations: ActivationsOption = None,
    kv_cache: Annotated[str | None, typer.Option(metavar="FORMAT", help="Round attention's keys and values.")] = None,
    keep: KeepOption = None,
    data: DataOption = None,
    text: TextOption = None,
    target: TargetOption = None,
    image: ImageOption = None,
    input_size: InputSizeOption = None,
    output_kind: OutputKindOption = None,
    backward: Annotated[bool, typer.Option("--backward", help="Trace the gradients too.")] = False,
    device: DeviceOption = None,
    scheduler: SchedulerOption = None,
    reference: Annotated[str, typer.Option(help="fp32 or fp64.")] = "fp32",
    risky_kl: RiskyKlOption = Thresholds.risky_kl,
    unsafe_kl: UnsafeKlOption = Thresholds.unsafe_kl,
    risky_sqnr_db: RiskySqnrOption = Thresholds.risky_sqnr_db,
    unsafe_sqnr_db: UnsafeSqnrOption = Thresholds.unsafe_sqnr_db,
    min_headroom_bits: HeadroomOption = Thresholds.min_headroom_bits,
    verbose: VerboseOption = False,
    as_json: JsonOption = False,
    output: OutputOption = None,
    fail_on: FailOnOption = FailOn.UNSAFE,
) -> None:
    """Run a model in low precision, and name the op to blame."""
    thresholds = thresholds_given(risky_kl, unsafe_kl, risky_sqnr_db, unsafe_sqnr_db, min_headroom_bits)
    with working() as progress, redirect_stdout(sys.stderr):  # a model's own prints must not spoil the JSON
        from numstab_core.analyses.trace import trace as tracing

        run = tracing.trace(
            model,
            text or None,
            format,
            recipe,
            backward,
            activations=activations,
            kv_cache=kv_cache,
            keep=keep or (),
            data=data or None,
            output_kind=output_kind,
            target=target,
            image=image,
            input_size=input_size,
            device=device,
            scheduler=scheduler,
            reference=reference,
            progress=progress,
            **thresholds,
        )
    report(run, as_json, verbose, output, fail_on)


def check(
    model: ModelArgument,
    mode: Annotated[
        str, typer.Option(help="given, quick or comprehensive. The last two add generated inputs.")
    ] = "given",
    data: DataOption = None,
    text: TextOption = None,
    target: TargetOption = None,
    image: ImageOption = None,
    precision_tolerance: float = StabilitySettings.precision_tolerance,
    overflow_threshold: float = StabilitySettings.overflow_threshold,
    underflow_threshold: float = StabilitySettings.underflow_threshold,
    min_gradient_norm: float = StabilitySettings.min_gradient_norm,
    max_gradient_norm: float = StabilitySettings.max_gradient_norm,
    max_loss_variation: float = StabilitySettings.max_loss_variation,
    iterations: int = StabilitySettings.iterations,
    seed: int = StabilitySettings.seed,
    verbose: VerboseOption = False,
    as_json: JsonOption = False,
    fail_on: FailOnOption = FailOn.UNSAFE,
) -> None:
    """Test a model's numerical stability in fp32."""
    from numstab_core.cli.printing import print_result

    with working() as progress, redirect_stdout(sys.stderr):
        from numstab_core.analyses.stability.suite import check_stability

        found = check_stability(
            model,
            text or None,
            mode=mode,
            data=data or None,
            target=target,
            image=image,
            progress=progress,
            precision_tolerance=precision_tolerance,
            overflow_threshold=overflow_threshold,
            underflow_threshold=underflow_threshold,
            min_gradient_norm=min_gradient_norm,
            max_gradient_norm=max_gradient_norm,
            max_loss_variation=max_loss_variation,
            iterations=iterations,
            seed=seed,
        )
    if as_json:
        typer.echo(found.to_json())
    else:
        print_result(found.text(verbose))
    exit_for(Verdict.SAFE if found.passed else Verdict.UNSAFE, fail_on)


def plan(
    model: ModelArgument,
    format: Annotated[str, typer.Option(help="fp16 or bf16.")] = "fp16",
    max_kl: Annotated[float, typer.Option(help="The budget for logits, in nats.")] = MAX_KL,
    min_sqnr_db: Annotated[
        float | None, typer.Option(help=f"The budget for other outputs. By default {MIN_SQNR_DB:g}.")
    ] = None,
    data: DataOption = None,
    text: Annotated[
        list[str] | None, typer.Option(help="One batch. Give several, so that half can be held out.")
    ] = None,
    target: TargetOption = None,
    image: ImageOption = None,
    input_size: InputSizeOption = None,
    output_kind: OutputKindOption = None,
    device: DeviceOption = None,
    scheduler: SchedulerOption = None,
    code: Annotated[Path | None, typer.Option(metavar="FILE.py", help="Write the fix's code.")] = None,
    risky_kl: RiskyKlOption = Thresholds.risky_kl,
    unsafe_kl: UnsafeKlOption = Thresholds.unsafe_kl,
    risky_sqnr_db: RiskySqnrOption = Thresholds.risky_sqnr_db,
    unsafe_sqnr_db: UnsafeSqnrOption = Thresholds.unsafe_sqnr_db,
    min_headroom_bits: HeadroomOption = Thresholds.min_headroom_bits,
    verbose: VerboseOption = False,
    as_json: JsonOption = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE.json", help="Save the plan.")] = None,
    fail_on: FailOnOption = FailOn.UNSAFE,
) -> None:
    """Find and verify the cheapest fix that lets a model run in fp16 or bf16."""
    from numstab_core.analyses.plan import saved_plan as plan_file
    from numstab_core.cli.printing import print_result, say
    from numstab_core.engine import code_checksum

    thresholds = thresholds_given(risky_kl, unsafe_kl, risky_sqnr_db, unsafe_sqnr_db, min_headroom_bits)
    if output and code and os.path.realpath(output) == os.path.realpath(code):
        raise NumstabError(f"--code and --output both name {code}. Give each a file of its own.")
    if output:
        check_can_save(output, plan_file.objection_to_replacing)
    if code:
        check_can_save(code, code_checksum.objection_to_replacing)
    with working() as progress, redirect_stdout(sys.stderr):
        from numstab_core.analyses.plan import plan as planning

        found = planning.plan(
            model,
            text or None,
            format,
            max_kl,
            min_sqnr_db=min_sqnr_db,
            data=data or None,
            output_kind=output_kind,
            target=target,
            image=image,
            input_size=input_size,
            device=device,
            scheduler=scheduler,
            progress=progress,
            **thresholds,
        )
    if as_json:
        typer.echo(found.to_json())
    else:
        print_result(found.text(verbose))
        is_for_a_graph = plan_file.is_for_a_graph(found.fixes[0])
        if found.met and (is_for_a_graph or plan_file.folds_into_a_folder(found.fixes[0])):
            written = "out.onnx" if is_for_a_graph else "FOLDER"
            writing = f"`numstab convert MODEL {written} --plan {output or 'plan.json'}` writes the first fix."
            say(writing if output else f"Save it with -o plan.json. Then {writing}")
        if found.met and not code and not is_for_a_graph:
            say("--code fix.py writes the first fix as a function, apply(model).")
    if output:
        found.save(output)
    if code:
        from numstab_core.exporters.python_file import PythonExporter

        assert found.fixes[0].precision
        PythonExporter().write(found.fixes[0].precision, code, silent)
    exit_for(Verdict.SAFE if found.met else Verdict.UNSAFE, fail_on)
