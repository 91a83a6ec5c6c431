"""The commands for stored tensors."""

from typing import Annotated

import typer

from numstab_core.cli.console import FailOn, FailOnOption, JsonOption, OutputOption, VerboseOption, report, working
from numstab_core.results.verdicts import Thresholds

ExcessOption = Annotated[float, typer.Option(help="Losing more bits than this, beyond plain rounding, is risky.")]
WorkersOption = Annotated[int | None, typer.Option(help="Threads to use. By default one for each core, up to 16.")]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler, whose workers can see the same files.")
]
UntypedOption = Annotated[
    str | None,
    typer.Option(
        metavar="FORMAT", help="The format of NumPy files that record only a width. By default bf16 or fp8_e4m3."
    ),
]


MapOption = Annotated[
    list[str] | None,
    typer.Option("--map", metavar="OLD=NEW", help="Replace OLD with NEW in one side's names, to match the other's."),
]


def scan(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Files, folders or Hugging Face ids.")],
    formats: Annotated[str, typer.Option(help="Formats to try, with commas between them.")] = "fp16,bf16",
    max_excess_bits: ExcessOption = Thresholds.max_excess_bits,
    min_headroom_bits: Annotated[
        float, typer.Option(help="This much headroom, or less, is risky.")
    ] = Thresholds.min_headroom_bits,
    untyped: UntypedOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    verbose: VerboseOption = False,
    as_json: JsonOption = False,
    output: OutputOption = None,
    fail_on: FailOnOption = FailOn.UNSAFE,
) -> None:
    """See what each format would do to a checkpoint, or to the checkpoints of one run."""
    from numstab_core.tensors import scan as scanning

    with working() as progress:
        run = scanning.scan(
            sources,
            formats,
            max_excess_bits=max_excess_bits,
            min_headroom_bits=min_headroom_bits,
            untyped=untyped,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
        )
    report(run, as_json, verbose, output, fail_on)


def compare(
    reference: Annotated[str, typer.Argument(help="The checkpoint or dump that is taken to be right.")],
    candidate: Annotated[str, typer.Argument(help="The one to check.")],
    format: Annotated[
        str | None, typer.Option(help="What the candidate was computed in, if it is stored wider.")
    ] = None,
    treat_as: Annotated[
        str | None, typer.Option(help="weights or activations. By default it is inferred from names and shapes.")
    ] = None,
    renames: MapOption = None,
    max_excess_bits: ExcessOption = Thresholds.max_excess_bits,
    untyped: UntypedOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    verbose: VerboseOption = False,
    as_json: JsonOption = False,
    output: OutputOption = None,
    fail_on: FailOnOption = FailOn.UNSAFE,
) -> None:
    """Find where two checkpoints or dumps differ by more than rounding."""
    from numstab_core.tensors import compare as comparing

    with working() as progress:
        run = comparing.compare(
            reference,
            candidate,
            format=format,
            treat_as=treat_as,
            map=renames,
            max_excess_bits=max_excess_bits,
            untyped=untyped,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
        )
    report(run, as_json, verbose, output, fail_on)
