"""`numstab gradcheck`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numstab_core.analyses.gradcheck.gradient_settings import GradientSettings, from_json
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.cli.console import FailOnCheck, JsonOption, working

if TYPE_CHECKING:
    from numstab_core.analyses.gradcheck.gradient_report import GradientReport

_VALUES = "Numbers, normal(4,8,scale=1,seed=0), uniform(...), positive(...), integers(...), or FILE[:TENSOR]."


def gradcheck(
    subject: Annotated[str, typer.Argument(metavar="EXPRESSION|MODEL", help="Without --input, it is a model.")],
    inputs: Annotated[list[str] | None, typer.Option("--input", metavar="NAME=VALUES", help=_VALUES)] = None,
    gradients: Annotated[
        list[str] | None, typer.Option("--gradient", metavar="NAME=EXPRESSION|FILE", help="Your own gradient.")
    ] = None,
    upstream: Annotated[
        str | None, typer.Option(metavar="VALUES", help="The output's gradient. By default random.")
    ] = None,
    settings: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="JSON, which the options override.")
    ] = None,
    step: Annotated[float | None, typer.Option(help=f"By default {GradientSettings.step}.")] = None,
    rtol: Annotated[float | None, typer.Option(help=f"By default {GradientSettings.rtol}.")] = None,
    atol: Annotated[float | None, typer.Option(help=f"By default {GradientSettings.atol}.")] = None,
    method: Annotated[str | None, typer.Option(help="central or forward.")] = None,
    elements: Annotated[
        str | None, typer.Option(help=f"How many to check one by one, or all. By default {GradientSettings.elements}.")
    ] = None,
    comparison: Annotated[str | None, typer.Option(help="elementwise or norm.")] = None,
    seed: int | None = None,
    as_json: JsonOption = False,
    fail_on: Annotated[FailOnCheck, typer.Option(help="The mildest verdict that exits with 1.")] = FailOnCheck.FAIL,
) -> None:
    """Check a gradient against finite differences."""
    from numstab_core.analyses.gradcheck.gradient_report import VERDICTS
    from numstab_core.cli.printing import say

    with working() as progress, redirect_stdout(sys.stderr):
        count = int(elements) if elements and elements.isdecimal() else elements
        options = {
            "step": step,
            "rtol": rtol,
            "atol": atol,
            "method": method,
            "elements": count,
            "comparison": comparison,
            "seed": seed,
        }
        all_settings = vars(from_json(settings.read_bytes(), settings.name)) if settings else {}
        all_settings = all_settings | {name: value for name, value in options.items() if value is not None}
        report = _check(
            subject,
            inputs=_by_name(inputs),
            gradients=_by_name(gradients),
            upstream=upstream,
            settings=all_settings,
            progress=progress,
        )
    if as_json:
        typer.echo(report.to_json())
    else:
        for number, line in enumerate(str(report).splitlines()):
            say(line, "bold" if number == 0 else "")
    if fail_on is not FailOnCheck.NEVER and VERDICTS.index(report.verdict) >= VERDICTS.index(fail_on.value):
        raise typer.Exit(1)


def _by_name(options: list[str] | None) -> dict[str, str]:
    """Parse repeated NAME=VALUES options."""
    values = {}
    for option in options or ():
        name, equals, text = (part.strip() for part in option.partition("="))
        if not equals or not name or name in values:
            raise NumstabError(f"{option!r} should be NAME=VALUES, with each name given once.")
        values[name] = text
    return values


def _check(
    subject: str,
    inputs: dict[str, str],
    gradients: dict[str, str],
    upstream: str | None,
    settings: dict[str, Any],
    progress: Progress,
) -> "GradientReport":
    """Run the check on an expression with its inputs, or on a model with its first batch."""
    from numstab_core.analyses.gradcheck.check import check_gradients
    from numstab_core.analyses.gradcheck.inputs import named_file, parse_input

    function: Any = subject
    tensors: dict[str, Any] = {name: parse_input(text, seed) for seed, (name, text) in enumerate(inputs.items())}
    if not inputs:
        if ".py:" not in subject and any(sign in subject for sign in "(*+@"):
            raise NumstabError("An expression needs its inputs, such as --input 'x=normal(4,8)'.")
        from numstab_core.backends.torch.memory import RunOptions
        from numstab_core.backends.torch.weights.lazy_tensors import in_memory
        from numstab_core.backends.torch.workload import copied
        from numstab_core.models.inputs.prompt import InputOptions
        from numstab_core.models.sources.model_source import ModelSource
        from numstab_core.models.sources.open_model import open_model
        from numstab_core.models.tasks.registry import OutputOptions

        model = open_model(
            ModelSource.of(subject),
            InputOptions(most_built_in=1),
            OutputOptions(),
            RunOptions(whole_copies=1),
            progress,
        )
        function = copied(model.module, in_memory)
        batch = model.batches[0]
        tensors = batch.kwargs or {str(index): value for index, value in enumerate(batch.args)}
    supplied: dict[str, Any] = {}
    for name, text in gradients.items():
        dump = named_file(text)
        supplied[name] = text if dump is None else dump
    upstream_tensor = None if upstream is None else parse_input(upstream, default_seed=len(inputs))
    return check_gradients(function, tensors, supplied, upstream=upstream_tensor, progress=progress, **settings)
