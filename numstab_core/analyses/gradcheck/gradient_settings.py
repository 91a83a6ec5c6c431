"""The gradient check's settings, and their JSON file."""

import json
from dataclasses import dataclass

from numstab_core.base.errors import NumstabError
from numstab_core.base.settings import check_types, with_changes
from numstab_core.rules.gradient_check import DEFAULT_ATOL, DEFAULT_RTOL

VERSION = 1
METHODS = ("central", "forward")
COMPARISONS = ("elementwise", "norm")
DISTRIBUTIONS = ("normal", "uniform", "positive", "integers")  # of random inputs


@dataclass(frozen=True)
class GradientSettings:
    """How a gradient is checked. `check_gradients` takes each field as a keyword."""

    step: float = 1e-5  # times |x|, where that is above 1
    rtol: float = DEFAULT_RTOL
    atol: float = DEFAULT_ATOL
    method: str = "central"
    elements: int | str = 1000  # checked one by one in each input, or "all"
    comparison: str = "elementwise"
    seed: int = 0

    def __post_init__(self) -> None:
        check_types(self)
        if not 1e-12 <= self.step <= 1:
            raise NumstabError(f"step must be from 1e-12 to 1, not {self.step!r}.")
        if self.seed >= 2**63:
            raise NumstabError("seed must be below 2**63.")
        if self.elements != "all" and (type(self.elements) is not int or self.elements < 1):
            raise NumstabError(f"elements must be a whole number, 1 or more, or 'all', not {self.elements!r}.")
        for name, choices in (("method", METHODS), ("comparison", COMPARISONS)):
            if getattr(self, name) not in choices:
                raise NumstabError(f"{name} must be {' or '.join(choices)}, not {getattr(self, name)!r}.")


def to_json(settings: GradientSettings) -> str:
    return json.dumps({"version": VERSION} | vars(settings), indent=1)


def from_json(content: bytes, name: str) -> GradientSettings:
    """Read the settings that `to_json` wrote. `name` is the file's, for errors."""
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise NumstabError(f"{name} is not JSON: {error}.") from error
    if not isinstance(stored, dict) or stored.pop("version", VERSION) != VERSION:
        raise NumstabError(f"{name} does not hold gradient check settings of version {VERSION}.")
    return with_changes(GradientSettings(), stored)
