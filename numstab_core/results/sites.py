"""Where in a model an op is."""

from typing import NamedTuple

from numstab_core.results.wording import module_text


class Site(NamedTuple):
    """An op in the model's code, as the table's columns of these names hold it. One in a loop runs many times."""

    module: str  # empty for the model itself
    op: str
    line: str = ""  # "file.py:12"; empty inside the framework's own modules

    def __str__(self) -> str:
        where = f"{self.op} in {module_text(self.module)}"
        return f"{where} ({self.line})" if self.line else where
