"""`numstab convert`."""

import json
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from numstab_core.base.errors import NumstabError
from numstab_core.cli.console import FailOn, FailOnOption, JsonOption, VerboseOption, exit_for, working
from numstab_core.cli.model_commands import DataOption
from numstab_core.cli.quantize_command import TemplateOption, announce
from numstab_core.cli.tensor_commands import UntypedOption
from numstab_core.results.vocabulary import Verdict


class OnOverflow(StrEnum):
    REFUSE = "refuse"
    KEEP = "keep"
    SATURATE = "saturate"


def convert(
    source: Annotated[str, typer.Argument(help="A file, folder or Hugging Face id.")],
    destination: Annotated[Path, typer.Argument(help="A new folder, or one new .safetensors, .onnx or .gguf file.")],
    format: Annotated[str, typer.Option(help="For every tensor that --set and --mix leave out.")] = "bf16",
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="PATTERN=FORMAT", help="Such as 'lm_head.*=keep'.")
    ] = None,
    mix: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="JSON that maps names or patterns to formats.")
    ] = None,
    overflow: Annotated[OnOverflow, typer.Option(help="What to do with a tensor that overflows.")] = OnOverflow.REFUSE,
    untyped: UntypedOption = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="For ONNX and diffusers: write this plan's fix.")
    ] = None,
    template: TemplateOption = None,
    data: DataOption = None,
    verbose: VerboseOption = False,
    as_json: JsonOption = False,
    fail_on: FailOnOption = FailOn.UNSAFE,
) -> None:
    """Write a checkpoint again in another format or a mix, a language model as GGUF, or an ONNX graph in fewer bits."""
    from numstab_core.analyses.convert import convert as converting
    from numstab_core.cli.printing import print_result
    from numstab_core.results.showing.export import strict_json
    from numstab_core.tensors.converting.format_patterns import parse_patterns

    with working() as progress:
        formats = parse_patterns(assignments or ())
        for pattern, name in (*_read_mix(mix).items(), ("*", format)):
            formats.setdefault(pattern, name)
        done = converting.convert(
            source,
            destination,
            formats,
            overflow=overflow.value,
            untyped=untyped,
            plan=plan,
            template=template,
            data=data or None,
            progress=progress,
            announce=announce,
        )
    if as_json:
        typer.echo(strict_json(asdict(done)))
    else:
        print_result(done.text(verbose))
    exit_for(done.verdict or Verdict.SAFE, fail_on)


def _read_mix(path: Path | None) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes()).items()) if path else {}
    except (ValueError, AttributeError, RecursionError) as error:
        raise NumstabError(f'{path} should be JSON such as {{"lm_head.weight": "fp32"}}.') from error
