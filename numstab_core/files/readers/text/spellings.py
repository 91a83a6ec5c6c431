"""How numbers are spelled by C, Fortran, NumPy and spreadsheets, and what only looks like one."""

import re
import unicodedata

NUMBER = re.compile(r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)", re.IGNORECASE | re.ASCII)

# Each with its replacement, and a mark without which the text need not be searched for it.
_OTHER_SPELLINGS = (
    ("(", r"\bnan\(\w*\)", "nan"),  # C: -nan(ind), nan(0x7fc0)
    ("#", r"\b1[.,]#INF0*(?:e\+0+)?\b", "inf"),  # older Microsoft C
    ("#", r"\b1[.,]#(?:IND|[QS]NAN)0*(?:e\+0+)?\b", "nan"),
    ("d", r"(?<![\w.])(\d*\.\d+|\d+\.|\d+(?=d[-+]))d([-+]?\d+)(?![\w.])", r"\1e\2"),  # Fortran's double precision
    (  # a printed scalar: tensor(1.5, device='cuda:0'), np.float32(1.5)
        "(",
        rf"\b(?:\w{{1,9}}\.)?(?:tensor|array|b?float\d*)\(({NUMBER.pattern})(?:,\s*\w+=(?:\(\)|[^()\n]){{0,200}})?\)",
        r"\1",
    ),
)
_SYMBOLS = {"\N{MINUS SIGN}": "-", "\N{INFINITY}": "inf", "\ufeff": ""}

_SLIPS = (
    r"[-+]?[.,]?\d[\d.,' ]*+\D?[\d.,]*",  # a stray character, or digits in groups
    r"#[A-Z/0]+[!?]?|N/?A|null|none|\*{2,}|\.{3}",  # a mark for a value that is missing, too wide or not shown
    # A fraction with something around it, such as [1.5 or 1.5ms. But 0.weight and 1.0.conv are names.
    r"(?:[\w.]++\(|[^\w.])*+(?:\d[\d_]*+\.(?![a-z]{2}|\d*\.\w)|\.\d|\d++e[-+]?\d|0x[\da-f.]++p).*",
    r"(?:[\w.]++\(|\W)*+[qs]?(?:nan|inf)[qsf]?\W*",
)
_SLIP = re.compile("|".join(_SLIPS), re.IGNORECASE)


def normalised(text: str) -> str:
    """The text with each number spelled as Python would."""
    text = unicodedata.normalize("NFKC", text)
    for symbol, plain in _SYMBOLS.items():
        text = text.replace(symbol, plain)
    for mark, spelling, plain in _OTHER_SPELLINGS:
        if mark in text or mark.upper() in text:
            text = re.sub(spelling, plain, text, flags=re.IGNORECASE)
    return text


def is_malformed_number(cell: str) -> bool:
    """Whether a cell that is no number was meant as one, and so must never pass for a heading or a label."""
    return _SLIP.fullmatch(cell) is not None
