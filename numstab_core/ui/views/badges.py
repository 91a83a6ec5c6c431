"""The badge of a verdict or a status, and the cards that carry one."""

from typing import Literal

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

# The theme gives these names the charts' verdict colours.
_BADGES: dict[str, tuple[Literal["green", "orange", "red", "gray"], str]] = {
    "safe": ("green", ":material/check_circle:"),
    "risky": ("orange", ":material/warning:"),
    "unsafe": ("red", ":material/dangerous:"),
    "pass": ("green", ":material/check_circle:"),
    "inconclusive": ("orange", ":material/help:"),
    "fail": ("red", ":material/dangerous:"),
    "passed": ("green", ":material/check_circle:"),
    "open": ("orange", ":material/help:"),
    "failed": ("red", ":material/dangerous:"),
    "info": ("gray", ":material/info:"),
}


def badge(level: str, label: str = "") -> None:
    """Draw a level's badge. With a `label`, only its colour and its icon give the level."""
    colour, icon = _BADGES[level]
    st.badge(label or level, icon=icon, color=colour)


def card() -> DeltaGenerator:
    """The frame of one card in a grid."""
    return st.container(border=True, gap="xsmall", height="stretch")


def card_header() -> DeltaGenerator:
    """A card's first row, with its title on the left and its badge on the right."""
    return st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="center")
