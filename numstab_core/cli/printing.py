"""Prints a result's text, with its verdicts in colour on a terminal."""

import errno
import os
import textwrap

from rich.console import Console
from rich.text import Text

from numstab_core.base.phrases import printable
from numstab_core.results.showing.lines import INDENT

_STYLES = {
    r"\b(?:safe|pass|passed)\b": "green",
    r"\b(?:risky|^[Oo]pen)\b": "yellow",
    r"\b(?:unsafe|fail|^[Ff]ailed)\b": "bold red",
    r"^(?:Cause|Fix|Also|Output):": "bold",
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raise, where Rich would exit with 1, which means unsafe."""
        self.quiet = True
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def say(text: str = "", style: str = "") -> None:
    """Print one line, with no markup and no control characters. On a terminal, it is wrapped only between words."""
    console = _Console()
    line = printable(text)
    if console.is_terminal and len(line) > console.width:
        indent = 2 * INDENT
        line = textwrap.fill(
            line, console.width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
    styled = Text(line, style)
    for pattern, word_style in _STYLES.items():
        styled.highlight_regex(pattern, word_style)
    console.print(styled, soft_wrap=True)


def print_result(text: str) -> None:
    """Print what a result's `text` gives. Its first line is the verdict."""
    first, *others = text.split("\n")
    say(first, "bold")
    for line in others:
        say(line)
