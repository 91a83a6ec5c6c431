"""Text from files and forms, made safe for the many Streamlit elements that read Markdown."""

import re

# A word that Markdown leaves alone: letters and digits, joined by single marks, and no address.
_HARMLESS = re.compile(r"(?!.*www\.)[(']?[-+]?[^\W_]+(?:[._,/'^+-]-?[^\W_]+)*[)'.,;:%?]*|±", re.IGNORECASE)
_SCALED_FORMAT = re.compile(  # none of these is a directive's name
    r"[a-z][a-z\d_]*:(?:tensor|channel|token|up|near|(?:group|block)\d+(?:x\d+)?)(?::asym)?[.,;]?"
)
_SPAN = re.compile(r"`[\w .-]+`[.,]?")
_WORDS = re.compile(r"(?<!\S)`[\w .-]+`[.,]?(?!\S)|\S+")


def code(text: object) -> str:
    """A code span, inside which nothing is interpreted."""
    flat = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", flat)), default=0))
    return f"{fence} {flat} {fence}" if "`" in flat else f"`{flat}`"


def plain(text: object) -> str:
    """A sentence that shows as typed: each word that Markdown might act on becomes a code span."""
    words = _WORDS.findall(str(text))
    return " ".join(
        w if any(kind.fullmatch(w) for kind in (_HARMLESS, _SCALED_FORMAT, _SPAN)) else code(w) for w in words
    )
