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
    """Put text on one line in a code span, inside which nothing is interpreted."""
    flat = " ".join(str(text).split())
    if "`" not in flat:
        return f"`{flat}`"
    longest_run = max(len(backticks) for backticks in re.findall("`+", flat))
    fence = "`" * (longest_run + 1)
    return f"{fence} {flat} {fence}"


def plain(text: object) -> str:
    """Make a sentence show as typed: each word that Markdown might act on becomes a code span."""
    return " ".join(word if _shows_as_typed(word) else code(word) for word in _WORDS.findall(str(text)))


def _shows_as_typed(word: str) -> bool:
    return any(pattern.fullmatch(word) for pattern in (_HARMLESS, _SCALED_FORMAT, _SPAN))
