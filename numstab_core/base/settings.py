"""Checks for settings that are frozen dataclasses."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from numstab_core.base.errors import NumstabError

AnySettings = TypeVar("AnySettings")


def with_changes(settings: AnySettings, changes: Mapping[str, Any]) -> AnySettings:
    """A copy of the settings with these fields changed. Raises NumstabError for a name that is no field."""
    anything: Any = settings
    known = [field.name for field in fields(anything)]
    unknown = [name for name in changes if name not in known]
    if unknown:
        raise NumstabError(f"{unknown[0]!r} is not an option. The settings are {', '.join(known)}.")
    result: AnySettings = replace(anything, **changes)
    return result


def check_types(settings: Any) -> None:
    """Raise NumstabError unless each flag is a bool, each count whole, and each number finite and not negative."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.type is bool and not isinstance(value, bool):
            raise NumstabError(f"{field.name} must be true or false, not {value!r}.")
        if field.type in (int, float):
            is_number = isinstance(value, int if field.type is int else int | float) and not isinstance(value, bool)
            if not is_number or not 0 <= value < math.inf:
                kind = "whole" if field.type is int else "finite"
                raise NumstabError(f"{field.name} must be a {kind} number, 0 or more, not {value!r}.")
