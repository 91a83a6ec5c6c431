"""An optimizer's settings, as its saved state holds them beside the tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ParamGroup:
    """The settings that an Adam optimizer applies to some of its parameters."""

    name: str  # such as "optimizer.param_groups.0"
    members: tuple[str, ...]  # their keys in the optimizer's `state`
    member_names: tuple[str, ...]  # in the model; empty unless the optimizer was given named parameters
    lr: float
    betas: tuple[float, float]
    eps: float


def _keys(items: Any) -> tuple[str, ...]:
    return tuple(str(key) for key in items if isinstance(key, str | int))


def adam_group(name: str, settings: Mapping[Any, Any]) -> ParamGroup | None:
    """Read one of an optimizer's `param_groups`. Returns None unless these are the plain settings of an Adam."""
    try:
        beta1, beta2 = map(float, settings["betas"])
        group = ParamGroup(
            name=name,
            members=_keys(settings.get("params", ())),
            member_names=_keys(settings.get("param_names", ())),
            lr=float(settings["lr"]),
            betas=(beta1, beta2),
            eps=float(settings["eps"]),
        )
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    if len(group.members) != len(settings["params"]):
        return None  # some optimizers keep the parameters themselves here, which must not be lost
    return group if 0 <= beta1 < 1 and 0 <= beta2 < 1 else None
