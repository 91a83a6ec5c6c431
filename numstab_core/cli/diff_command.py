"""`numstab diff`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from numstab_core.base.errors import NumstabError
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
from numstab_core.cli.model_commands import (
    DataOption,
    DeviceOption,
    InputSizeOption,
    ModelArgument,
    OutputKindOption,
    TextOption,
)
from numstab_core.cli.tensor_commands import MapOption, SchedulerOption
from numstab_core.cli.threshold_options import (
    HeadroomOption,
    RiskyKlOption,
    RiskySqnrOption,
    UnsafeKlOption,
    UnsafeSqnrOption,
    thresholds_given,
)
from numstab_core.results.verdicts import Thresholds


def diff(
    reference: ModelArgument,
    candidate: Annotated[
        list[str] | None,
        typer.Argument(help="Another such model, or a quantised checkpoint or GGUF file of it. Several are ranked."),
    ] = None,
    runtime: Annotated[str | None, typer.Option(help="llama.cpp, to run GGUF files in the real thing.")] = None,
    format: Annotated[str | None, typer.Option(help="Run the candidate in fp16 or bf16.")] = None,
    renames: MapOption = None,
    itself: Annotated[
        str | None,
        typer.Option(help="With no candidate, run the reference a second way: attention, batched or cached."),
    ] = None,
    data: DataOption = None,
    text: TextOption = None,
    input_size: InputSizeOption = None,
    output_kind: OutputKindOption = None,
    device: DeviceOption = None,
    scheduler: SchedulerOption = None,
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
    """Run two models on the same inputs, and name each module that computes something else."""
    thresholds = thresholds_given(risky_kl, unsafe_kl, risky_sqnr_db, unsafe_sqnr_db, min_headroom_bits)
    candidates = candidate or []
    if output and len(candidates) > 1:
        raise NumstabError("--output saves the result of one candidate. For several, use --json.")
    with working() as progress, redirect_stdout(sys.stderr):
        from numstab_core.analyses.diff import diff as diffing
        from numstab_core.cli.printing import print_result
        from numstab_core.results.ranking import Ranking

        result = diffing.diff(
            reference,
            candidates if len(candidates) > 1 else next(iter(candidates), None),
            text or None,
            format=format,
            map=renames,
            itself=itself,
            runtime=runtime,
            data=data or None,
            input_size=input_size,
            output_kind=output_kind,
            device=device,
            scheduler=scheduler,
            progress=progress,
            **thresholds,
        )
    if not isinstance(result, Ranking):
        report(result, as_json, verbose, output, fail_on)
        return
    if as_json:
        typer.echo(result.to_json())
    else:
        print_result(result.text(verbose))
    exit_for(result.verdict, fail_on)
