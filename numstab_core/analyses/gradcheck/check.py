"""The gradient check: autograd, or a gradient that the caller supplies, against finite differences."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.analyses.gradcheck.bugs import recognise
from numstab_core.analyses.gradcheck.culprit import culprit_of
from numstab_core.analyses.gradcheck.differences import Differ
from numstab_core.analyses.gradcheck.expression import Expression
from numstab_core.analyses.gradcheck.gradient_report import GradientReport, InputReport
from numstab_core.analyses.gradcheck.gradient_settings import GradientSettings
from numstab_core.analyses.gradcheck.inputs import check_size
from numstab_core.analyses.gradcheck.one_input import Rounding, check_input, root_mean_square, step_errors
from numstab_core.analyses.gradcheck.problem import Problem, as_tensor
from numstab_core.backends.torch.isolation import isolated
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.phrases import counted, listed
from numstab_core.base.progress import Progress, silent
from numstab_core.base.settings import changed
from numstab_core.numerics.difference import difference
from numstab_core.numerics.formats import FORMATS, FP64, Format
from numstab_core.numerics.measures import difference_measures

EXPRESSION_SECONDS = 300
_UPSTREAM, _OUTPUT = "upstream", "out"  # what a gradient's expression may use besides the inputs
_SPREADS = 3  # of the rounding errors in a narrow gradient, which another kernel draws anew
_STEEPEST = 1e8  # beyond this slope, or below its inverse, an output has jumped or has moved by rounding alone
_FEWEST_ELEMENTS = 2  # of each parameter, when many share the sample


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
    chosen = changed(GradientSettings(), settings)
    if not isinstance(inputs, Mapping):
        inputs = (
            {str(index): value for index, value in enumerate(inputs)} if isinstance(inputs, tuple) else {"x": inputs}
        )
    with isolated(torch.device("cpu")), np.errstate(all="ignore"):
        return _Check(fn, inputs, gradients or {}, upstream, chosen, progress).report()


class _Check:
    def __init__(
        self,
        fn: Any,
        inputs: Mapping[str, Any],
        supplied: Mapping[str, Any],
        upstream: Any,
        settings: GradientSettings,
        progress: Progress,
    ) -> None:
        self.settings, self.progress, self.notes = settings, progress, list[str]()
        self.deadline = time.monotonic() + EXPRESSION_SECONDS if isinstance(fn, str) else math.inf
        self.fn, self.inputs = Expression(fn, list(inputs)) if isinstance(fn, str) else fn, inputs
        if isinstance(fn, str):
            for value in inputs.values():
                check_size(tuple(np.shape(value)))
        self.problem = Problem(self.fn, inputs)
        if unknown := [name for name in supplied if name not in self.problem.variables]:
            raise NumstabError(f"A gradient is given for {unknown[0]}, which is not a floating-point input.")
        names = [*inputs, _UPSTREAM, _OUTPUT]
        self.supplied = {name: Expression(g, names) if isinstance(g, str) else g for name, g in supplied.items()}
        if isinstance(self.fn, Expression):
            self.fn.check_sizes({name: torch.as_tensor(value) for name, value in self.problem.inputs.items()})
        self.outputs = _attempt("The function fails on these inputs", self.problem.call)
        if not sum(output.numel() for output in self.outputs):
            raise NumstabError("The function gives no floating-point tensor, so it has no gradient.")
        masked = torch.cat([output.reshape(-1).isneginf() for output in self.outputs])  # differences leave these out
        self.upstream = self._choose_upstream(upstream).masked_fill(masked & ~masked.all(), 0)
        # A scalar's upstream gradient is random too, but its figures are shown for an upstream of 1.
        self.shown_per = float(self.upstream) if self.upstream.numel() == 1 and upstream is None else 1.0
        self.done, self.activity = 0.0, ""

    def _choose_upstream(self, given: Any) -> Tensor:
        size = sum(output.numel() for output in self.outputs)
        if given is not None:
            upstream: Tensor = torch.as_tensor(as_tensor(given, torch.float64)).double().reshape(-1)
            if upstream.numel() != size or not upstream.isfinite().all():
                raise NumstabError(f"The upstream gradient must have {size:,} finite elements, as the output has.")
            return upstream
        if any(not isinstance(g, Expression) or _UPSTREAM not in g.uses for g in self.supplied.values()):
            self.notes.append(
                "The gradient you gave is taken to be that of the output's sum, as it has no upstream gradient."
            )
            return torch.ones(size, dtype=torch.float64)
        random = np.random.default_rng([self.settings.seed, 1])
        # Never near 0, which would hide an output, nor near 1, which would hide a backward that ignores it.
        drawn = random.uniform(0.6, 1.4, size) * random.choice([-1.0, 1.0], size) if size > 1 else np.array([1.25])
        if len(self.outputs) > 1:  # a steep output would hide a fault in the others
            slopes = np.array(self.problem.slopes_of_outputs(random))
            slopes = np.where((slopes > 1 / _STEEPEST) & (slopes < _STEEPEST), slopes, 1.0)
            drawn /= np.repeat(slopes, [output.numel() for output in self.outputs])
        return torch.from_numpy(drawn)

    def _analytical(self, problem: Problem, upstream: Tensor) -> dict[str, Tensor]:
        found = problem.gradients(upstream) if set(problem.variables) - set(self.supplied) else {}
        for name, gradient in self.supplied.items():
            variable = problem.variables[name]
            if isinstance(gradient, Expression):
                output = problem.call()[0].clone()
                if output.numel() != upstream.numel():
                    raise NumstabError("A gradient can be given as an expression only for a function with one output.")
                scope = {_UPSTREAM: upstream.to(output.dtype).reshape(output.shape).clone(), _OUTPUT: output} | {
                    key: torch.as_tensor(value).detach().clone() for key, value in problem.inputs.items()
                }
                gradient.check_sizes(scope)
                gradient = gradient(**scope)
            gradient = torch.as_tensor(as_tensor(gradient, torch.float64))
            if gradient.shape != variable.shape and gradient.dim():
                hint = " It looks transposed." if gradient.shape == variable.shape[::-1] else ""
                raise NumstabError(
                    f"The gradient of {name} has shape {list(gradient.shape)}, not {list(variable.shape)}.{hint}"
                )
            found[name] = gradient.expand(variable.shape).contiguous()
        return {name: found[name].detach().double() for name in problem.variables}

    def _tick(self) -> None:
        if time.monotonic() > self.deadline:
            raise NumstabError(
                f"The check ran past its limit of {EXPRESSION_SECONDS} s. Use smaller inputs, or fewer elements."
            )
        self.progress(self.done, self.activity)

    def _rounding(self, name: str, dump: NDArray[Any]) -> Rounding:
        """A dump in a narrow type cannot be closer than that type's rounding, of the result and of each step to it."""
        dtype = str(getattr(self.supplied.get(name), "dtype", "")).removeprefix("torch.")
        format = next((format for format in FORMATS.values() if format.dtype.name == dtype), FP64)
        if (step := 2.0 ** (1 - format.precision)) <= max(self.settings.rtol, 2.0**-50) and format.bits > 16:
            return Rounding(self.settings.rtol)
        rtol, lost = max(step, self.settings.rtol), np.full(dump.size, step * root_mean_square(dump) / _SPREADS)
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
                lost = ((narrow - wide) / self.shown_per).reshape(-1).numpy()
                unrounded = (wide / self.shown_per).reshape(-1).numpy()
        slack = _SPREADS * root_mean_square(lost) + format.smallest
        self.notes.append(
            f"The gradient of {name} is stored in {format.name}, so its relative tolerance is {rtol:.2g}, and its "
            f"absolute one about {slack:.2g}."
        )
        return Rounding(rtol, slack, 1.5 * abs(lost), unrounded)

    def _problem_in(self, format: Format) -> Problem:
        return Problem(self.fn, self.inputs, getattr(torch, format.dtype.name))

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
            self.notes.append(f"Correct bits were not measured in {listed(errors)}, where it fails ({first_error}).")
        return bits

    def report(self) -> GradientReport:
        problem, settings, per = self.problem, self.settings, self.shown_per
        exact = _attempt("The backward pass fails", lambda: self._analytical(problem, self.upstream))
        analytical = {name: gradient.numpy() / per for name, gradient in exact.items()}
        differ = Differ(problem, self.upstream.numpy() / per, settings, self._tick)
        largest = max(float(np.abs(np.nan_to_num(g, posinf=0, neginf=0)).max()) for g in analytical.values())
        undefined = sum(int((output.isnan() | output.isposinf()).sum()) for output in self.outputs)
        if undefined:
            self.notes.append(f"The function gives {counted(undefined, 'NaN or infinite value')} at these inputs.")
        if problem.widening:
            self.notes.append("The function uses narrower types inside. They were raised to float64 for the check.")
        if zero := [name for name in problem.parameters if (x := problem.variables[name]).dim() > 1 and not x.any()]:
            self.notes.append(
                f"{zero[0]} is all zero, which can hide a fault in earlier layers. Try other weights too."
            )
        bits, reports = self._correct_bits(exact), dict[str, InputReport]()
        for name, gradient in analytical.items():
            self.done, self.activity = len(reports) / len(analytical), f"Checking {name}"
            count = gradient.size if isinstance(settings.elements, str) else settings.elements
            if name in problem.parameters and not isinstance(settings.elements, str):
                count = max(count // len(problem.parameters), _FEWEST_ELEMENTS)
            checked = check_input(differ, name, gradient.reshape(-1), count, self._rounding(name, gradient), largest)
            bug = self._bug(name, gradient, checked.elements) if checked.verdict == "fail" else None
            verdict = "inconclusive" if undefined and checked.verdict == "pass" else checked.verdict
            sweep = (
                step_errors(differ, name, checked.elements)
                if name not in problem.parameters or verdict != "pass"
                else {}
            )
            notes = (*(bug[1:] if bug else ()), *checked.notes)
            reports[name] = InputReport(
                verdict, gradient.shape, checked.elements, notes, bug[0] if bug else None, sweep, bits[name]
            )
        by_autograd = (found for name, found in reports.items() if name not in self.supplied)
        if culprit := any(found.verdict == "fail" for found in by_autograd) and culprit_of(problem, self.notes):
            self.notes.append(f"The fault is in the backward pass of {culprit}.")
        return GradientReport(reports, tuple(self.notes), settings, str(culprit or ""))

    def _bug(self, name: str, gradient: Any, elements: Any) -> tuple[str, str] | None:
        if not np.isfinite(gradient).all():
            op = None if name in self.supplied else self.problem.first_bad_op(self.upstream)
            return "not_finite", f"{op or 'The gradient you gave'} makes NaN or infinity out of finite values."

        def doubled() -> Any:
            given = self.supplied.get(name)
            takes_upstream = given is None or (isinstance(given, Expression) and _UPSTREAM in given.uses)
            return (
                self._analytical(self.problem, 2 * self.upstream)[name].numpy() / self.shown_per
                if takes_upstream
                else None
            )

        decided = elements.query("status in ('pass', 'fail')")
        return recognise(gradient, decided["flat"].to_numpy(), decided["numerical"].to_numpy(), doubled)


def _attempt(problem: str, work: Callable[[], Any]) -> Any:
    try:
        return work()
    except NumstabError:
        raise
    except Exception as error:
        raise NumstabError(f"{problem}: {one_line(error)}") from error
