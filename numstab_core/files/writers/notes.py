"""Puts the notes of a conversion into sentences."""

from collections.abc import Mapping

_MOST_NAMES_SHOWN = 30


def note_sentences(notes: Mapping[str, list[str]]) -> tuple[str, ...]:
    """A sentence for each note, with the names that it is about. A note without names is left out."""
    return tuple(f"{note}: {abridged_list(names)}." for note, names in notes.items() if names)


def abridged_list(names: list[str]) -> str:
    """The first names, and how many more there are."""
    shown = ", ".join(names[:_MOST_NAMES_SHOWN])
    if len(names) <= _MOST_NAMES_SHOWN:
        return shown
    return f"{shown} and {len(names) - _MOST_NAMES_SHOWN:,} more"
