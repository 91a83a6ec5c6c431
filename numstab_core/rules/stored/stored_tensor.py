"""The case that the rules in cast_rules.py and value_rules.py are asked about."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Role
from numstab_core.rules.rule import Location, Rule


def is_quantised_by_default(axes: Any, role: Any) -> Any:
    """Whether a tensor, or each of many, goes below 16 bits by default. No kernel takes biases, norms or buffers so."""
    return (axes > 1) & (role != Role.BUFFER) & (role != Role.OPTIMIZER)


class StoredTensor(msgspec.Struct, frozen=True):
    """A tensor in a format, under the names of the table's columns.

    A rule's condition gets all rows at once, with an array in each field, and its words get one row.
    """

    thresholds: Thresholds
    location: Location
    role: Any
    dtype: Any
    format: Any
    count: Any
    nan: Any
    inf: Any
    zeros: Any
    is_mask: Any
    min: Any
    max: Any
    peak: Any
    mean: Any
    std: Any
    overflow: Any
    underflow: Any
    sqnr_db: Any
    expected_db: Any
    max_rel_error: Any
    excess_bits: Any
    headroom_bits: Any
    outlier_ratio: Any
    outlier_channel: Any
    exempt: Any  # no tool would put it in this format, so what the format does to it is not judged
    can_condemn: Any  # not in a recording, whose run has a loss to go by
    bulk_db: Any  # its SQNR if its few largest values did not count as signal
    flushed: Any  # percent of the nonzero values
    small_values_matter: Any  # not where they are noise, or gradients that a loss scale lifts
    level_may_hide_error: Any  # only the differences between its values are its signal
    width: Any  # of its last axis; infinite for a vector, and unless its format has blocks
    # Of its format.
    scaled: Any
    format_bits: Any
    block: Any  # 0 if it has none
    precision: Any
    smallest: Any  # infinite if it is scaled
    has_infinity: Any

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def rms_error(self) -> Any:
        return np.hypot(self.mean, self.std) * 10 ** (-self.sqnr_db / 20)


# What puts each rule's findings in order: the higher, the worse.
Badness = dict[Rule[StoredTensor], Callable[[StoredTensor], Any]]
