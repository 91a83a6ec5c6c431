"""numstab: does a model survive fp16, bf16 or fp8, where does it break, and why?

The names in `__all__` are the public API. Everything else may change.
"""

from numstab_core.numerics.errors import NumstabError
from numstab_core.numerics.rounding import cast
from numstab_core.results.run import Run, load
from numstab_core.tensors.scan import scan

__all__ = ["NumstabError", "Run", "cast", "load", "scan"]
