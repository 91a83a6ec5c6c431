"""An optimizer's settings, as its saved state holds them beside the tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ParamGroup:
    name: str  # such as "optimizer.param_groups.0"
    members: tuple[str, ...]  # their keys in the optimizer's `state`
    member_names: tuple[str, ...]  # in the model; empty unless the optimizer was given named parameters
    lr: float
    betas: tuple[float, float]
    eps: float


def adam_group(name: str, settings: Mapping[Any, Any]) -> ParamGroup | None:
    """None unless these are the plain settings of an Adam."""
    try:
        members, names = (
            tuple(str(key) for key in settings.get(kind, ()) if isinstance(key, str | int))
            for kind in ("params", "param_names")
        )
        first, second = map(float, settings["betas"])
        group = ParamGroup(name, members, names, float(settings["lr"]), (first, second), float(settings["eps"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    # Some optimizers keep the parameters themselves here, which must not be lost.
    return group if len(members) == len(settings["params"]) and 0 <= first < 1 and 0 <= second < 1 else None
