"""Where in a model an op is."""

from typing import NamedTuple


class Site(NamedTuple):
    """An op in the model's code. One in a loop runs many times."""

    module: str
    op: str
    line: str  # "file.py:12"; empty inside torch's own modules
