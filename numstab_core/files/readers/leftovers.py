"""Lists what a reader does not measure, with how much that leaves unknown."""

import re
from collections.abc import Iterator

from numstab_core.base.phrases import size_text
from numstab_core.files.storage.mapped import FileRegion
from numstab_core.files.storage.unpacking import plain_head, plain_name
from numstab_core.files.text import decode
from numstab_core.results.skipped import Skipped

# Shorter runs of plain numbers or bytes are settings, such as betas or a hash.
FEWEST_NUMBERS, FEWEST_BYTES = 16, 1024

_NEVER_VALUES = re.compile(
    r".*\.(png|jpe?g|gif|webp|bmp|svg|ico|pdf|docx|pptx|wav|mp3|mp4|flac|ogg|webm|mov|pyc|py|ipynb|md|html?|log|numstab)"
    r"|.*\.tfevents\..*|.*\.(wandb|spm|tiktoken|ya?ml|toml)|thumbs\.db"
    r"|.*(token|vocab|piece|spm|bpe|config|trainer_state).*\.(model|json|txt).*",
)
_FRACTION = r"(?:\d\.(?!\d*\.)\d*+(?:e[-+]?\d+)?|\de[-+]?\d+|\b(?:nan|inf|infinity)\b)"
_RUN_OF_FRACTIONS = re.compile(rf"(?:{_FRACTION}[-+\s,;\[\]\d]+?){{{FEWEST_NUMBERS}}}", re.IGNORECASE)
_LINE_OF_NUMBERS = re.compile(r"^[-+\d.,;e\[\] \t]*+\r?$", re.IGNORECASE | re.MULTILINE)
_SAMPLE_BYTES = 1 << 14


def unread_bytes(name: str, size: int) -> Skipped:
    return Skipped(name, f"{size_text(size)} of raw bytes, which do not say what they hold", unread=size)


def trailing(rest: FileRegion) -> Iterator[Skipped]:
    """List what follows the end of a file's content as unread, unless that is padding."""
    if rest.size > _SAMPLE_BYTES or (rest.size and rest.read().strip(b"\0\r\n ")):
        reason = f"{size_text(rest.size)} follow what could be read, and are in no known format"
        yield Skipped(f"the end of {rest.path.name}", reason, unread=rest.size)


def is_numeric(head: bytes) -> bool:
    """Tells the start of a dump as text from the notes and vocabularies that also end in .txt."""
    if _is_binary(head):
        return False
    body = re.sub(r"(?im)^#.*|nan|inf|tensor|array|dtype=\S*|[\s()\[\]]", "", decode(head).text)
    return 0 < len(body) < 2 * len(re.findall(r"[-+\d.,;]", body))


def has_fractions(head: bytes) -> bool:
    """Whether the start of a table shows anything but words and whole numbers."""
    return _is_binary(head) or bool(re.search(rf"(?im){_FRACTION}|^[^,\n]*\d,\d+(?:[;\t]|\r?$)", decode(head).text))


def is_binary(file: FileRegion) -> bool:
    return _is_binary(file.read(0, _SAMPLE_BYTES))


def _is_binary(head: bytes) -> bool:
    return not head.startswith((b"\xff\xfe", b"\xfe\xff")) and re.search(rb"[\0-\x06\x0e-\x19]", head) is not None


def could_hold_values(name: str, file: FileRegion) -> bool:
    """Whether a file that no reader takes might hold a model's values.

    Pictures, logs, code, configs and tokenizers could not.
    """
    name = plain_name(name).lower().rpartition("/")[2]
    if _NEVER_VALUES.fullmatch(name):
        return False
    head = plain_head(file, _SAMPLE_BYTES)
    if name.endswith(".model") and head.startswith(b"\n"):  # as a SentencePiece model does
        return False
    if _is_binary(head) or head.startswith(b"version https://git-lfs"):
        return True
    text = decode(head).text
    if _RUN_OF_FRACTIONS.search(text):
        return True
    if is_numeric(head):
        numbers = text
    elif name.endswith(".json"):
        return False  # indented JSON puts even Adam's two betas on lines of their own
    else:
        numbers = " ".join(_LINE_OF_NUMBERS.findall(text))
    return len(re.findall(_FRACTION, numbers, re.IGNORECASE)) > 1


def other_member(name: str, member: FileRegion) -> Skipped:
    """The entry for a member that is no part of its archive's format."""
    unread = member.size if could_hold_values(name, member) else 0
    return Skipped(name, "left out: a member of the archive that its format does not know", unread=unread)
