"""The gradient check: autograd, or a gradient that the caller supplies, against finite differences."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.analyses.gradcheck.bugs import KnownBug, recognise
from numstab_core.analyses.gradcheck.culprit import culprit_of
from numstab_core.analyses.gradcheck.differences import FiniteDifferences
from numstab_core.analyses.gradcheck.expression import Expression
from numstab_core.analyses.gradcheck.gradient_report import GradientReport, InputReport
from numstab_core.analyses.gradcheck.gradient_settings import GradientSettings
from numstab_core.analyses.gradcheck.inputs import check_size
from numstab_core.analyses.gradcheck.one_input import RoundingAllowance, check_input, root_mean_square, step_errors
from numstab_core.analyses.gradcheck.problem import GradientProblem, as_tensor
from numstab_core.backends.torch.isolation import isolated
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.phrases import counted, listed
from numstab_core.base.progress import Progress, silent
from numstab_core.base.settings import with_changes
from numstab_core.numerics.difference import difference
from numstab_core.numerics.formats import FORMATS, FP64, Format
from numstab_core.numerics.measures import difference_measures
from numstab_core.rules.gradient_check import DUMP_DEVIATIONS, DUMP_ELEMENT_MARGIN

EXPRESSION_SECONDS = 300
_UPSTREAM, _OUTPUT = "upstream", "out"  # what a gradient's expression may use besides the inputs
_STEEPEST = 1e8  # beyond this slope, or below its inverse, an output has jumped or has moved by rounding alone
_FEWEST_ELEMENTS = 2  # of each parameter, when many share the sample
_WITHIN_FLOAT64 = 2.0**-50  # float64's epsilon is below this, so its own rounding never widens a tolerance


def check_gradients(
    fn: Any,
    inputs: Any,
    gradients: Mapping[str, Any] | None = None,
    *,
    upstream: Any = None,
    progress: Progress = silent,
    **settings: Any,
) -> GradientReport:
    """Check the gradient of `fn(**inputs)` with respect to each floating-point input, and a module's parameters.

    `fn` is a function, an autograd.Function, a module or an expression. `gradients` replaces autograd's for some
    inputs, each by a tensor or an expression. `upstream` is the gradient of the output: by default random, or
    all ones if a supplied gradient cannot take it into account. GradientSettings: step, rtol, atol, method, elements,
    comparison, seed. `fn` and the inputs are left as they were.
    """
    checked_settings = with_changes(GradientSettings(), settings)
    if isinstance(inputs, tuple):
        inputs = {str(index): value for index, value in enumerate(inputs)}
    elif not isinstance(inputs, Mapping):
        inputs = {"x": inputs}
    with isolated(torch.device("cpu")), np.errstate(all="ignore"):
        check = _Check(
            fn, inputs, supplied=gradients or {}, upstream=upstream, settings=checked_settings, progress=progress
        )
        return check.report()


class _Check:
    """One call of `check_gradients`.

    Making it validates the arguments and runs the function once; `report` does the rest.
    """

    def __init__(
        self,
        fn: Any,
        inputs: Mapping[str, Any],
        supplied: Mapping[str, Any],
        upstream: Any,
        settings: GradientSettings,
        progress: Progress,
    ) -> None:
        self.settings = settings
        self.progress = progress
        self.inputs = inputs
        self.notes: list[str] = []
        self.share_done = 0.0
        self.activity = ""
        self.fn = fn
        self.deadline = math.inf
        if isinstance(fn, str):  # it may come from a browser, so its time and memory are limited
            self.deadline = time.monotonic() + EXPRESSION_SECONDS
            self.fn = Expression(fn, list(inputs))
            for value in inputs.values():
                check_size(tuple(np.shape(value)))
        self.problem = GradientProblem(self.fn, inputs)
        for name in supplied:
            if name not in self.problem.variables:
                raise NumstabError(f"A gradient is given for {name}, which is not a floating-point input.")
        self.supplied = {
            name: Expression(gradient, [*inputs, _UPSTREAM, _OUTPUT]) if isinstance(gradient, str) else gradient
            for name, gradient in supplied.items()
        }
        if isinstance(self.fn, Expression):
            self.fn.check_sizes({name: torch.as_tensor(value) for name, value in self.problem.inputs.items()})
        self.outputs = _attempt("The function fails on these inputs", self.problem.call)
        if not sum(output.numel() for output in self.outputs):
            raise NumstabError("The function gives no floating-point tensor, so it has no gradient.")
        masked = torch.cat([output.reshape(-1).isneginf() for output in self.outputs])  # differences leave these out
        self.upstream = self._choose_upstream(upstream).masked_fill(masked & ~masked.all(), 0)
        # A scalar's upstream gradient is random too, but its figures are shown for an upstream of 1.
        self.display_divisor = float(self.upstream) if self.upstream.numel() == 1 and upstream is None else 1.0

    def _choose_upstream(self, given: Any) -> Tensor:
        """Return the outputs' flat gradient: the one given, ones if a supplied gradient needs that, or random."""
        size = sum(output.numel() for output in self.outputs)
        if given is not None:
            upstream: Tensor = torch.as_tensor(as_tensor(given, torch.float64)).double()
            shape, wanted = upstream.squeeze().shape, self.outputs[0].squeeze().shape
            if len(self.outputs) == 1 and len(shape) > 1 and shape != wanted:
                hint = " It looks transposed." if shape == wanted[::-1] else ""
                raise NumstabError(
                    f"The upstream gradient has shape {list(upstream.shape)}, and the output has "
                    f"{list(self.outputs[0].shape)}.{hint}"
                )
            upstream = upstream.reshape(-1)
            if upstream.numel() != size or not upstream.isfinite().all():
                raise NumstabError(f"The upstream gradient must have {size:,} finite elements, as the output has.")
            return upstream
        if not all(_takes_upstream(gradient) for gradient in self.supplied.values()):
            self.notes.append(
                "The gradient you gave is taken to be that of the output's sum, as it has no upstream gradient."
            )
            return torch.ones(size, dtype=torch.float64)
        random = np.random.default_rng([self.settings.seed, 1])
        # Never near 0, which would hide an output, nor near 1, which would hide a backward that ignores it.
        drawn = np.array([1.25])
        if size > 1:
            drawn = random.uniform(0.6, 1.4, size) * random.choice([-1.0, 1.0], size)
        if len(self.outputs) > 1:  # a steep output would hide a fault in the others
            slopes = np.array(self.problem.slopes_of_outputs(random))
            slopes = np.where((slopes > 1 / _STEEPEST) & (slopes < _STEEPEST), slopes, 1.0)
            drawn /= np.repeat(slopes, [output.numel() for output in self.outputs])
        return torch.from_numpy(drawn)

    def _analytical(self, problem: GradientProblem, upstream: Tensor) -> dict[str, Tensor]:
        """Return each variable's gradient in float64: the supplied one if there is one, else autograd's."""
        needs_autograd = set(problem.variables) - set(self.supplied)
        gradients = problem.gradients(upstream) if needs_autograd else {}
        for name, gradient in self.supplied.items():
            variable = problem.variables[name]
            if isinstance(gradient, Expression):
                gradient = _evaluate_gradient(gradient, problem, upstream)
            gradient = torch.as_tensor(as_tensor(gradient, torch.float64))
            if gradient.shape != variable.shape and gradient.dim():
                hint = " It looks transposed." if gradient.shape == variable.shape[::-1] else ""
                raise NumstabError(
                    f"The gradient of {name} has shape {list(gradient.shape)}, not {list(variable.shape)}.{hint}"
                )
            gradients[name] = gradient.expand(variable.shape).contiguous()
        return {name: gradients[name].detach().double() for name in problem.variables}

    def _tick(self) -> None:
        """Show progress, and stop a check that has run out of time."""
        if time.monotonic() > self.deadline:
            raise NumstabError(
                f"The check ran past its limit of {EXPRESSION_SECONDS} s. Use smaller inputs, or fewer elements."
            )
        self.progress(self.share_done, self.activity)

    def _rounding(self, name: str, dump: NDArray[Any]) -> RoundingAllowance:
        """Work out how far the gradient of `name` may be off, given the type in which it was supplied.

        A dump in a narrow type cannot be closer than that type's rounding, of the result and of each step to it.
        """
        dtype = str(getattr(self.supplied.get(name), "dtype", "")).removeprefix("torch.")
        format = next((format for format in FORMATS.values() if format.dtype.name == dtype), FP64)
        epsilon = 2.0 ** (1 - format.precision)
        if format.bits > 16 and epsilon <= max(self.settings.rtol, _WITHIN_FLOAT64):
            return RoundingAllowance(self.settings.rtol)
        rtol = max(epsilon, self.settings.rtol)
        lost = np.full(dump.size, epsilon * root_mean_square(dump) / DUMP_DEVIATIONS)
        unrounded = None
        try:  # autograd need not be right, or even there, but what it loses in the format tells
            narrow = self._problem_in(format).gradients(self.upstream)[name].double()
            wide = self._problem_in(FP64).gradients(self.upstream)[name].double()
        except Exception as error:  # from the user's function
            self.notes.append(
                f"Autograd gives no gradient of {name} in {format.name} ({one_line(error)}), so what rounding costs it "
                "is estimated from its size."
            )
        else:
            if wide.any() and narrow.isfinite().all():
                lost = ((narrow - wide) / self.display_divisor).reshape(-1).numpy()
                unrounded = (wide / self.display_divisor).reshape(-1).numpy()
        slack = DUMP_DEVIATIONS * root_mean_square(lost) + format.smallest
        self.notes.append(
            f"The gradient of {name} is stored in {format.name}, so its relative tolerance is {rtol:.2g}, and its "
            f"absolute one about {slack:.2g}."
        )
        return RoundingAllowance(rtol, slack, element_slack=DUMP_ELEMENT_MARGIN * abs(lost), unrounded=unrounded)

    def _problem_in(self, format: Format) -> GradientProblem:
        return GradientProblem(self.fn, self.inputs, getattr(torch, format.dtype.name))

    def _correct_bits(self, exact: dict[str, Tensor]) -> dict[str, dict[str, float]]:
        """Measure how many bits of each gradient are right when it is computed in fp32, bf16 and fp16.

        The figure is NaN where the result is not finite. A format in which the function fails is left out, with a note.
        """
        bits: dict[str, dict[str, float]] = {name: {} for name in exact}
        errors: dict[str, str] = {}
        for format in (FORMATS["fp32"], FORMATS["bf16"], FORMATS["fp16"]):
            try:
                rounded = self._analytical(self._problem_in(format), self.upstream)
            except Exception as error:  # from the user's function
                errors[format.name] = one_line(error)
                continue
            for name in exact:
                if isinstance(self.supplied.get(name), Expression | None):  # a tensor cannot be computed again
                    apart = difference(exact[name].numpy(), rounded[name].numpy(), format)
                    bits[name][format.name] = difference_measures(apart, FP64, format)["bits"]
        if errors:
            first_error = next(iter(errors.values()))
            self.notes.append(f"It cannot be run in {listed(errors)} to count the correct bits there ({first_error}).")
        return bits

    def report(self) -> GradientReport:
        """Check every input and parameter, and look for the culprit if autograd is wrong."""
        exact = _attempt("The backward pass fails", lambda: self._analytical(self.problem, self.upstream))
        analytical = {name: gradient.numpy() / self.display_divisor for name, gradient in exact.items()}
        differences = FiniteDifferences(
            self.problem, self.upstream.numpy() / self.display_divisor, self.settings, self._tick
        )
        largest = max(_finite_peak(gradient) for gradient in analytical.values())
        undefined = sum(int((output.isnan() | output.isposinf()).sum()) for output in self.outputs)
        self._note_caveats(undefined)
        correct_bits = self._correct_bits(exact)

        reports: dict[str, InputReport] = {}
        for name, gradient in analytical.items():
            self.share_done = len(reports) / len(analytical)
            self.activity = f"Checking {name}"
            count = self._sample_size(name, gradient.size)
            rounding = self._rounding(name, gradient)
            checked = check_input(differences, name, gradient.reshape(-1), count, rounding=rounding, largest=largest)
            bug = self._bug(name, gradient, checked.elements) if checked.verdict == "fail" else None
            bits = _at_most(correct_bits[name], checked.elements) if checked.verdict == "fail" else correct_bits[name]
            verdict = "inconclusive" if undefined and checked.verdict == "pass" else checked.verdict
            is_sound_parameter = name in self.problem.parameters and verdict == "pass"  # too many to sweep
            reports[name] = InputReport(
                verdict=verdict,
                shape=gradient.shape,
                elements=checked.elements,
                notes=(bug.description, *checked.notes) if bug else tuple(checked.notes),
                bug=bug.name if bug else None,
                step_errors={} if is_sound_parameter else step_errors(differences, name, checked.elements),
                correct_bits=bits,
            )

        autograd_fails = any(report.verdict == "fail" for name, report in reports.items() if name not in self.supplied)
        culprit = culprit_of(self.problem, self.notes) if autograd_fails else None
        if culprit:
            self.notes.append(f"The fault is in the backward pass of {culprit}. {culprit.cause}".strip())
        return GradientReport(reports, tuple(self.notes), self.settings, culprit=str(culprit or ""))

    def _note_caveats(self, undefined_outputs: int) -> None:
        if undefined_outputs:
            values = counted(undefined_outputs, "NaN or infinite value")
            self.notes.append(f"The function gives {values} at these inputs.")
        if self.problem.widening:
            self.notes.append("The function uses narrower types inside. They were raised to float64 for the check.")
        for name in self.problem.parameters:
            weight = self.problem.variables[name]
            if weight.dim() > 1 and not weight.any():
                self.notes.append(
                    f"{name} is all zero, which can hide a fault in earlier layers. Try other weights too."
                )
                break

    def _sample_size(self, name: str, size: int) -> int:
        """Return how many elements of a variable to check one by one. A module's parameters share one sample."""
        count = self.settings.elements
        if isinstance(count, str):  # "all"
            return size
        if name in self.problem.parameters:
            return max(count // len(self.problem.parameters), _FEWEST_ELEMENTS)
        return count

    def _bug(self, name: str, gradient: NDArray[Any], elements: pd.DataFrame) -> KnownBug | None:
        """Name the bug behind a gradient that failed, if it is a common one."""
        if not np.isfinite(gradient).all():
            op = None if name in self.supplied else self.problem.first_bad_op(self.upstream)
            maker = op or "The gradient you gave"
            return KnownBug("not_finite", f"{maker} makes NaN or infinity out of finite values.")

        def doubled() -> Any:
            supplied = self.supplied.get(name)
            if supplied is not None and not _takes_upstream(supplied):
                return None
            return self._analytical(self.problem, 2 * self.upstream)[name].numpy() / self.display_divisor

        decided = elements.query("status in ('pass', 'fail')")
        return recognise(gradient, decided["flat"].to_numpy(), decided["numerical"].to_numpy(), doubled)


def _at_most(bits: dict[str, float], elements: pd.DataFrame) -> dict[str, float]:
    """Limit the bits that agree with a wrong float64 gradient to those in which that agrees with the differences."""
    decided = elements.query("status in ('pass', 'fail')")
    if not (decided["status"] == "fail").any():  # the fault is in elements that were not checked one by one
        return dict.fromkeys(bits, 0.0)
    apart = difference(decided["numerical"].to_numpy(), decided["analytical"].to_numpy(), FP64)
    right = float(np.nan_to_num(difference_measures(apart, FP64, FP64)["bits"]))
    return {format: min(count, right) for format, count in bits.items()}


def _takes_upstream(supplied_gradient: Any) -> bool:
    return isinstance(supplied_gradient, Expression) and _UPSTREAM in supplied_gradient.uses


def _finite_peak(values: NDArray[Any]) -> float:
    return float(np.abs(np.nan_to_num(values, posinf=0, neginf=0)).max())


def _evaluate_gradient(gradient: Expression, problem: GradientProblem, upstream: Tensor) -> Any:
    """Evaluate a gradient's expression on copies of the inputs, the output and the upstream gradient."""
    output = problem.call()[0].clone()
    if output.numel() != upstream.numel():
        raise NumstabError("A gradient can be given as an expression only for a function with one output.")
    scope = {_UPSTREAM: upstream.to(output.dtype).reshape(output.shape).clone(), _OUTPUT: output}
    for name, value in problem.inputs.items():
        scope[name] = torch.as_tensor(value).detach().clone()
    gradient.check_sizes(scope)
    return gradient(**scope)


def _attempt(message: str, work: Callable[[], Any]) -> Any:
    """Run the user's code, and turn whatever it raises into a NumstabError that starts with `message`."""
    try:
        return work()
    except NumstabError:
        raise
    except Exception as error:
        raise NumstabError(f"{message}: {one_line(error)}") from error
