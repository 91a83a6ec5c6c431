"""`numstab quantize`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from numstab_core.analyses.defaults import ROUNDINGS, USUAL_FORMATS, USUAL_GGUF_FORMATS, USUAL_ONNX_FORMATS
from numstab_core.base.phrases import printable
from numstab_core.cli.console import JsonOption, VerboseOption, working
from numstab_core.cli.model_commands import (
    ActivationsOption,
    DataOption,
    DeviceOption,
    InputSizeOption,
    KeepOption,
    OutputKindOption,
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

_FORMATS_HELP = (
    "The formats to choose from, with commas. Add keep to let layers stay unquantised. "
    f"By default {', '.join(USUAL_FORMATS)}; for GGUF {', '.join(USUAL_GGUF_FORMATS)}; "
    f"and for ONNX {', '.join(USUAL_ONNX_FORMATS)}."
)
TemplateOption = Annotated[
    str | None,
    typer.Option(metavar="OTHER.gguf", help="Any GGUF of the same model, if numstab cannot lay this kind out itself."),
]


def announce(note: str) -> None:
    """Print a note before the work starts, apart from the result."""
    print(printable(note), file=sys.stderr)


def quantize(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or folder, or an .onnx file.")],
    destination: Annotated[Path, typer.Argument(help="A new folder, or a new .gguf or .onnx file.")],
    formats: Annotated[str | None, typer.Option(help=_FORMATS_HELP)] = None,
    bits: Annotated[float | None, typer.Option(help="A budget: bits for each quantised weight, with scales.")] = None,
    size: Annotated[
        str | None, typer.Option(help="A budget: a size such as 4GB, or for GGUF a name such as Q4_K_M.")
    ] = None,
    max_kl: Annotated[float | None, typer.Option(help="A budget: the KL on held-out inputs, in nats.")] = None,
    min_sqnr_db: Annotated[float | None, typer.Option(help="A budget: the SQNR on held-out inputs, in dB.")] = None,
    max_time: Annotated[
        float | None, typer.Option(help="For ONNX, alone or with a budget: the time, as a share of fp32's.")
    ] = None,
    activations: ActivationsOption = None,
    rounding: Annotated[
        str, typer.Option(help="gptq, which makes up for each rounding error, or nearest.")
    ] = ROUNDINGS[0],
    keep: KeepOption = None,
    template: TemplateOption = None,
    data: DataOption = None,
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
) -> None:
    """Write the best mix of formats for a budget, for from_pretrained, llama.cpp or onnxruntime."""
    from numstab_core.cli.printing import print_result

    thresholds = thresholds_given(risky_kl, unsafe_kl, risky_sqnr_db, unsafe_sqnr_db, min_headroom_bits)
    with working() as progress, redirect_stdout(sys.stderr):
        from numstab_core.analyses.quantize.quantize import quantize as quantize_model

        result = quantize_model(
            model,
            destination,
            formats,
            bits=bits,
            size=size,
            max_kl=max_kl,
            min_sqnr_db=min_sqnr_db,
            max_time=max_time,
            activations=activations,
            rounding=rounding,
            keep=keep or (),
            template=template,
            data=data or None,
            input_size=input_size,
            output_kind=output_kind,
            device=device,
            scheduler=scheduler,
            progress=progress,
            announce=announce,
            **thresholds,
        )
    if as_json:
        typer.echo(result.to_json())
    else:
        print_result(result.text(verbose))
    raise typer.Exit(0 if result.met and result.verdict != Verdict.UNSAFE else 1)
