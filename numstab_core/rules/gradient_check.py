"""Does a gradient agree with its finite differences? The limits of the gradient check. See docs/gradients.md.

analyses/gradcheck takes the differences. Whether they make a pass, a failure or a kink is decided by what is here.
"""

import math
from dataclasses import dataclass

# The default tolerances are those of torch.autograd.gradcheck, so that the two agree on ordinary functions.
DEFAULT_RTOL = 1e-3
DEFAULT_ATOL = 1e-5

# The relative error that a few float64 ops leave in a result. The noise of a difference is computed from it.
FLOAT64_ROUNDING = 4 * 2.0**-53
# That noise is a typical size and no bound, so an error counts only beyond this many times it.
NOISE_MARGIN = 4

# One element.
_SMOOTH_GAP = 0.1  # of the slope. Sides that differ by more have a corner between them, and may agree by chance.
_SMOOTH_TOLERANCES = 4  # allowed on top of that, so that a slope near zero can be smooth too
_STEADY_SHARE = 0.1  # of the slope. Estimates that vary by more between steps have not settled.
_STEADY_DISTANCE = 0.5  # of the distance to the analytical value. Estimates that vary by more could yet reach it.
_SHRINKING_DISTANCE = 0.01  # of that distance. Estimates of a zero slope shrink with the step, and never settle closer.
_KINK_NOISE = 10  # times the noise. A smaller gap between the two sides may be rounding alone.
_KINK_DRIFT = 0.05  # of the gap. Curvature's gap shrinks tenfold with the step, while a corner's sides stay.
_KINK_REACH = 2  # gaps from the central slope. Either side's slope lies well within that.
_JUMP_RTOL = 1e-3  # a jump has the same height at every step, but for the slope on either side of it

# A whole input.
_HIDEABLE_ERROR = 0.05  # of a typical element. If more could hide beyond the sample, a pass would claim too much.
_ZERO_BY_CONSTRUCTION = 1e-9  # of the largest gradient of any input. Less is float64's residue of terms that cancel.

# A gradient that was dumped in a narrow type. Another kernel makes other rounding errors than torch's, of a like size.
DUMP_DEVIATIONS = 3  # times the root mean square of torch's errors, which covers nearly all draws
DUMP_ELEMENT_MARGIN = 1.5  # times torch's error at the same element, since cancellation there hurts every kernel

# A known bug is named if undoing it leaves this share of the gradient's norm: loose enough for a dump in bf16.
BUG_MATCH = 0.01

# A submodule that is checked alone, along one direction.
_MODULE_RTOL = DEFAULT_RTOL  # as for the whole
_MODULE_GAPS = 10  # times the gap between the two sides' slopes and their noise, so that a kink is never blamed


@dataclass(frozen=True)
class Slopes:
    """The forward and the backward difference of one element, at one step size."""

    step: float
    forward: float
    backward: float
    noise: float  # what the outputs' rounding could add to either

    @property
    def central(self) -> float:
        """The central difference. At the edge of a domain, it is the one side that is finite."""
        sides = [slope for slope in (self.forward, self.backward) if math.isfinite(slope)]
        return sum(sides) / len(sides) if sides else math.nan

    @property
    def gap(self) -> float:
        """How far the two sides differ, or 0 if one is not finite."""
        gap = abs(self.forward - self.backward)
        return gap if math.isfinite(gap) else 0.0


@dataclass(frozen=True)
class Tolerance:
    """How far an analytical gradient may lie from a numerical one."""

    rtol: float
    atol: float
    strict_atol: float  # tightened for small gradients, which `atol` would pass whatever they were

    def around(self, numerical: float, noise: float) -> float:
        """Return the error allowed at this value. Noise loosens `strict_atol` again, as far as `atol`."""
        return self.rtol * abs(numerical) + max(self.strict_atol, min(self.atol, NOISE_MARGIN * noise))


def tolerance_for(rtol: float, atol: float, slack: float, typical: float, largest: float) -> Tolerance:
    """Return the tolerance for an input whose gradient has this `typical` size.

    `slack` is what a narrow dump's rounding adds, and `largest` is the peak gradient of any input.
    """
    strict_atol = min(atol, max(rtol * typical, _ZERO_BY_CONSTRUCTION * largest))
    return Tolerance(rtol, atol, strict_atol=slack + strict_atol)


def agrees(analytical: float, slopes: Slopes, tolerance: Tolerance) -> bool:
    """Whether this step confirms the analytical value, and is smooth and quiet enough to be believed."""
    numerical = slopes.central
    allowed = tolerance.around(numerical, slopes.noise)
    is_smooth = slopes.gap <= _SMOOTH_GAP * abs(numerical) + _SMOOTH_TOLERANCES * allowed
    return abs(analytical - numerical) <= allowed and slopes.noise <= allowed and is_smooth


def settles_elsewhere(analytical: float, wide: Slopes, middle: Slopes, narrow: Slopes, tolerance: Tolerance) -> bool:
    """Whether three neighbouring steps agree with each other on a value that is not the analytical one."""
    estimates = [wide.central, middle.central, narrow.central]
    if not all(map(math.isfinite, estimates)) or 0 in estimates:  # a zero may be a step that was absorbed
        return False
    numerical = estimates[1]
    allowed = tolerance.around(numerical, middle.noise)
    distance = abs(analytical - numerical)
    spread = max(max(estimates) - min(estimates), narrow.gap)
    leeway = allowed
    if abs(estimates[2]) < abs(estimates[0]):
        leeway = max(allowed, _SHRINKING_DISTANCE * distance)
    is_steady = spread < _STEADY_DISTANCE * distance and spread < _STEADY_SHARE * abs(numerical) + leeway
    return is_steady and distance > allowed + spread + NOISE_MARGIN * middle.noise


def is_clearly_nonzero(analytical: float, noise: float, tolerance: Tolerance) -> bool:
    """Whether an analytical value is wrong for a function that does not move at any step."""
    return abs(analytical) > tolerance.around(0, noise) + NOISE_MARGIN * noise


def is_kink(analytical: float, wide: Slopes, narrow: Slopes) -> bool:
    """Whether the function has a corner or a jump here, so that no gradient is the right one."""
    if not narrow.gap > _KINK_NOISE * narrow.noise:
        return False
    drift = abs(wide.forward - narrow.forward) + abs(wide.backward - narrow.backward)
    is_corner = drift < _KINK_DRIFT * narrow.gap and abs(analytical - narrow.central) <= _KINK_REACH * narrow.gap
    is_jump = math.isclose(wide.gap * wide.step, narrow.gap * narrow.step, rel_tol=_JUMP_RTOL)
    return is_corner or is_jump


def could_hide_a_fault(hidden_error: float, typical: float, atol: float) -> bool:
    """Whether the elements beyond the sample are covered too loosely for a pass."""
    return hidden_error > max(_HIDEABLE_ERROR * typical, atol)


def is_zero_by_construction(peak: float, largest: float, atol: float) -> bool:
    """Whether an input's gradient is rightly zero, as that of a bias before a softmax is, while others are not."""
    return largest > atol and peak <= _ZERO_BY_CONSTRUCTION * largest


def module_agrees(analytical: float, slopes: Slopes) -> bool:
    """Whether a submodule's own gradient along a direction agrees with the differences along it."""
    numerical = (slopes.forward + slopes.backward) / 2
    allowed = _MODULE_RTOL * abs(numerical) + _MODULE_GAPS * (abs(slopes.forward - slopes.backward) + slopes.noise)
    return abs(analytical - numerical) <= allowed
