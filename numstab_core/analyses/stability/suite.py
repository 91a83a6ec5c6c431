"""The stability suite: six tests of a model in fp32, on its own inputs or on made ones."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.analyses.stability import checks
from numstab_core.analyses.stability.activation_sizes import ActivationMeter
from numstab_core.analyses.stability.combining import combine_test, distinct_findings
from numstab_core.analyses.stability.layer_gradients import GradientNorm, forward_with_graph, layer_gradients
from numstab_core.analyses.stability.made_inputs import PATHOLOGICAL, made_inputs
from numstab_core.analyses.stability.stability_case import StabilityCase
from numstab_core.analyses.stability.stability_report import MODES, TESTS, CheckResult, StabilityReport
from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions, checked_forecast
from numstab_core.backends.torch.workload import Workload, converter, copied, fresh
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.progress import Progress, silent
from numstab_core.base.settings import with_changes
from numstab_core.engine.batch_metrics import check_scorable
from numstab_core.models.inputs.prompt import DataPath, InputOptions
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.models.sources.open_model import open_model
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.numerics.formats import FP64
from numstab_core.rules.stability_tests import RAISED, StabilityMeasure

STABILITY_RUN_OPTIONS = RunOptions(reference=FP64, candidates=8, traces=0, whole_copies=2)
MOST_BUILT_IN = 3  # inputs, since each is run some fifteen times


class _LayerSize(NamedTuple):
    """A row of the report's table of layers, for one input."""

    layer: str
    measure: str  # "activation" for an op's peak, or "gradient" for a layer's norm
    value: float


def check_stability(
    model: Any,
    inputs: Any = None,
    *,
    mode: str = "given",
    loss: Callable[[Any], Tensor] | None = None,
    data: DataPath | Sequence[DataPath] | None = None,
    target: str | None = None,
    image: DataPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> StabilityReport:
    """Test a model's parameters, outputs, activations, precision, loss and gradients, on a copy in eval mode.

    The model and its inputs are given as for `trace`. `mode` "quick" or "comprehensive" adds made inputs of the same
    shape. `loss` takes the model's output. See docs/stability.md for the settings.
    """
    if mode not in MODES:
        raise NumstabError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
    suite_settings = with_changes(StabilitySettings(), MODES[mode] | settings)
    input_options = InputOptions(
        inputs, target=target, image=image, with_loss=True, data=data, most_built_in=MOST_BUILT_IN
    )
    loaded = open_model(ModelSource.of(model), input_options, OutputOptions(), STABILITY_RUN_OPTIONS, progress)
    return run_suite(loaded, suite_settings, loss, progress)


@isolated(CPU)
def run_suite(
    loaded: LoadedModel, settings: StabilitySettings, loss: Callable[[Any], Tensor] | None, progress: Progress
) -> StabilityReport:
    """Run the six tests on a model that is already open, for `check_stability` and for the dashboard."""
    loaded.check_whole()
    checked_forecast(loaded.label, loaded.module, loaded.batches, STABILITY_RUN_OPTIONS)
    to_fp32 = converter(torch.float32, CPU)
    to_fp64 = converter(torch.float64, CPU)
    model = copied(loaded.module, to_fp32).eval()
    model_in_fp64 = copied(loaded.module, to_fp64).eval()
    batches = {f"given {number}": batch.mapped(to_fp32) for number, batch in enumerate(loaded.batches, 1)}
    batches |= made_inputs(batches["given 1"], settings)

    of_parameters = checks.check_parameters(model, settings)
    by_input: dict[str, dict[str, CheckResult]] = {}
    layer_rows: list[tuple[str, str, str, float]] = []
    for label, batch in batches.items():
        progress(len(by_input) / len(batches), f"Testing on input {label}")
        case = StabilityCase(
            workload=Workload(model, (batch,)),
            task=loaded.task,
            settings=settings,
            loss=loss,
            magnitude=abs(PATHOLOGICAL.get(label, 1.0)),
        )
        by_test, sizes = _run_tests(case, Workload(model_in_fp64, (batch.mapped(to_fp64),)))
        by_input[label] = by_test | {"parameters": of_parameters}
        layer_rows += [(label, *size) for size in sizes]

    results = {test: combine_test(test, by_input) for test in TESTS}
    if settings.verbose:
        logger = logging.getLogger("numstab")
        for test, result in results.items():
            logger.info("%s: %s. %s", test, "passed" if result.passed else "failed", result.message)
    grid = pd.DataFrame(
        {"test": test, "input": label, "passed": by_test[test].passed, "score": by_test[test].score}
        for test in TESTS
        for label, by_test in by_input.items()
    )
    return StabilityReport(
        source=loaded.label,
        tests=results,
        findings=distinct_findings(of_parameters, by_input),
        grid=grid,
        layers=pd.DataFrame(layer_rows, columns=["input", *_LayerSize._fields]),
        settings=settings,
    )


def _run_tests(case: StabilityCase, in_fp64: Workload) -> tuple[dict[str, CheckResult], list[_LayerSize]]:
    """Run the five tests that need an input. Returns their results, and the size of each activation and gradient.

    The model and the loss are the user's code, and may raise anything. That fails the test, with a finding.
    """
    meter = ActivationMeter()
    try:
        workload = fresh(case.workload)
        forward_pass = forward_with_graph(workload, meter)
    except Exception as error:
        not_run = dict.fromkeys(TESTS, CheckResult(score=0.0, metrics={}, ran=False))
        return not_run | {"forward": _failed_by_raising("The forward pass", error, meter.failed_module)}, []
    outputs = forward_pass.outputs
    check_scorable(case.task.scorer(outputs, workload.batches).extent)
    activations = list(meter.sizes.values())
    gradients: dict[str, GradientNorm] = {}

    def test_gradients() -> CheckResult:
        gradients.update(layer_gradients(case, forward_pass))
        unreached = {layer for layer, _ in forward_pass.leaves} - gradients.keys()
        return checks.check_gradients(case, gradients, unreached=len(unreached))

    tests: dict[str, Callable[[], CheckResult]] = {
        "forward": lambda: checks.check_forward_pass(case, outputs),
        "activations": lambda: checks.check_activations(case, activations),
        "precision": lambda: checks.check_precision(case, outputs, in_fp64),
        "loss": lambda: checks.check_loss(case),
        "gradients": test_gradients,
    }
    results = {}
    for name, test in tests.items():
        try:
            results[name] = test()
        except Exception as error:
            results[name] = _failed_by_raising(f"The {name} test", error)

    sizes = [_LayerSize(activation.site.module, "activation", activation.peak) for activation in activations]
    sizes += [_LayerSize(layer, "gradient", gradient.norm) for layer, gradient in gradients.items()]
    return results, sizes


def _failed_by_raising(what: str, error: Exception, module: str | None = None) -> CheckResult:
    measure = StabilityMeasure(f"{what} raised {one_line(error).rstrip('.')}", value=math.nan, layer=module or "")
    return CheckResult(score=0.0, metrics={}, findings=checks.layer_findings(RAISED, measure))
