"""Which format each tensor gets in a conversion."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled.targets import Target, parse_target

KEEP = "keep"  # in place of a format: leave the tensor as it is


def _is_writable(format: Target) -> bool:
    if isinstance(format, Format):
        return format.scalar is not None
    return format.rule.has_free_scales and format.element.scalar is not None and not format.needs_rows


def parse_choice(name: str) -> Target | None:
    return None if str(name).strip().lower() == KEEP else parse_target(name)


def parse_patterns(lines: Iterable[str]) -> dict[str, str]:
    """From lines such as `*.lm_head.* = fp32`."""
    by_pattern: dict[str, str] = {}
    for line in filter(None, map(str.strip, lines)):
        if not (parts := re.fullmatch(r"(.*\S)\s*=\s*(\S+)", line)):
            raise NumstabError(f"{line!r} should be a tensor's name or a pattern, then = and a format.")
        format = parse_choice(parts[2])
        by_pattern.setdefault(parts[1], format.name if format else KEEP)
    return by_pattern


def matching_patterns(names: Iterable[str], patterns: Iterable[str]) -> dict[str, str]:
    """Each name that a pattern covers, with that pattern: its own name, or else the first that matches."""
    names, patterns = dict.fromkeys(names), list(patterns)
    found = {pattern: pattern for pattern in patterns if pattern in names}
    for pattern in (pattern for pattern in patterns if pattern not in names):
        if not (matches := [name for name in names if fnmatchcase(name, pattern)]):
            raise NumstabError(f"No tensor is called {pattern}. In a pattern, * stands for any text.")
        found = dict.fromkeys(matches, pattern) | found
    return found


def parse_formats_by_pattern(format: str | Mapping[str, str]) -> dict[str, Target | None]:
    if not isinstance(format, str | Mapping) or not format:
        raise NumstabError("format must be a format's name, or a mapping from tensors' names or patterns to those.")
    given = {"*": format} if isinstance(format, str) else format
    parsed = {name: parse_choice(name) for name in map(str, given.values())}
    return {str(pattern): parsed[str(name)] for pattern, name in given.items()}


def check_writable(formats: Iterable[Target | None]) -> None:
    """As tensors by themselves, with no model round them."""
    if unwritable := next((found for found in formats if found and not _is_writable(found)), None):
        raise NumstabError(
            f"numstab can analyse {unwritable.name}, but not write it here: safetensors has no agreed layout for it. "
            "It writes fp32, fp16, bf16 and fp8, which may be scaled as in fp8_e4m3:channel. From a Hugging Face "
            "model's folder to a new folder, it also writes linear layers in int8, int4, nvfp4 and mxfp4."
        )
