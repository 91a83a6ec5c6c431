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
    """Parse a format's name. Returns None for `keep`."""
    return None if str(name).strip().lower() == KEEP else parse_target(name)


def parse_patterns(lines: Iterable[str]) -> dict[str, str]:
    """Parse lines such as `*.lm_head.* = fp32` into a format's name for each pattern."""
    by_pattern: dict[str, str] = {}
    for line in filter(None, map(str.strip, lines)):
        parts = re.fullmatch(r"(.*\S)\s*=\s*(\S+)", line)
        if not parts:
            raise NumstabError(f"{line!r} should be a tensor's name or a pattern, then = and a format.")
        format = parse_choice(parts[2])
        by_pattern.setdefault(parts[1], format.name if format else KEEP)
    return by_pattern


def matching_patterns(names: Iterable[str], patterns: Iterable[str]) -> dict[str, str]:
    """Each name that a pattern covers, with that pattern: its own name, or else the first that matches."""
    names, patterns = dict.fromkeys(names), list(patterns)
    pattern_by_name = {pattern: pattern for pattern in patterns if pattern in names}
    for pattern in (pattern for pattern in patterns if pattern not in names):
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise NumstabError(f"No tensor is called {pattern}. In a pattern, * stands for any text.")
        pattern_by_name = dict.fromkeys(matches, pattern) | pattern_by_name
    return pattern_by_name


def parse_formats_by_pattern(format: str | Mapping[str, str]) -> dict[str, Target | None]:
    """Parse the `format` argument of `convert`: one name for all tensors, or a name for each pattern."""
    if not isinstance(format, str | Mapping) or not format:
        raise NumstabError("format must be a format's name, or a mapping from tensors' names or patterns to those.")
    given = {"*": format} if isinstance(format, str) else format
    parsed = {name: parse_choice(name) for name in map(str, given.values())}
    return {str(pattern): parsed[str(name)] for pattern, name in given.items()}


def check_writable(formats: Iterable[Target | None]) -> None:
    """Raise NumstabError for a format that cannot be written as bare tensors, with no model round them."""
    unwritable = next((format for format in formats if format and not _is_writable(format)), None)
    if unwritable:
        raise NumstabError(
            f"numstab can analyse {unwritable.name}, but not write it here: safetensors has no agreed layout for it. "
            "It writes fp32, fp16, bf16 and fp8, which may be scaled as in fp8_e4m3:channel. From a Hugging Face "
            "model's folder to a new folder, it also writes linear layers in int8, int4, nvfp4 and mxfp4."
        )
