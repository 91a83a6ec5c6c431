"""The thresholds by which `compare` reads a dump: whether it holds activations, and how much noise is sound in it.

They are applied in tensors/comparing/. The rules that then judge each tensor are in dumps.py.
"""

from numstab_core.numerics.formats import FORMATS
from numstab_core.rules.pairs import MeasuredPair

# Activations are allowed more error than weights, so taking a checkpoint for a dump could hide a fault. Tensors count
# as activations only if at most one in so many is named as a parameter is, and most share the length of their batch.
TENSORS_PER_PARAMETER_NAME = 10
FEWEST_IN_ONE_BATCH = 3
SHARE_IN_ONE_BATCH = 0.7

# Rounding to nearest errs by at most half a step. A candidate within that everywhere is a cast, and no run made it.
ONE_ROUNDING_ULP = 0.5

# Values that are all exact in 16 bits were computed in 16 bits. A few, such as 0.5 and 0.25, could be so by chance.
FEWEST_DISTINCT_FRACTIONS = 16

# A tensor within so many bits of one rounding's error has taken on none from the tensors before it.
ONE_ROUNDING_EXCESS_BITS = 1.0

# Where a dump's order has to be inferred, a gap this wide parts sound tensors from those after a fault. Sound
# neighbours lie closer. All SQNRs below LOWEST_DB count as the same, so that no gap opens among them.
FAULT_GAP_DB = 8.0
LOWEST_DB = -50.0

_BUILT_UP_DB = 23.0  # beyond one rounding, in the deepest tensors of sound runs
_SUMS_DB = 18.0  # what a matmul's sums add to one rounding, where they are no wider than its result
# A dump of fewer tensors is a selection from a run, so its first inexact ones may come from deep in the model.
_FEWEST_OF_A_WHOLE_RUN = 20
_INEXACT_TO_SHOW_THE_NOISE = 2


def lowest_sound_db(tensor: MeasuredPair, *, dump_size: int, inexact_before: int) -> float:
    """The lowest SQNR that an activation's format explains, before earlier tensors have shown the run's noise."""
    level: float = tensor.row["expected_db"]
    if tensor.format.precision > FORMATS["fp16"].precision:  # narrower formats keep their sums in fp32
        level -= _SUMS_DB
    starts_a_selection = dump_size < _FEWEST_OF_A_WHOLE_RUN and inexact_before < _INEXACT_TO_SHOW_THE_NOISE
    if "logits" in tensor.row["name"] or starts_a_selection:
        level -= _BUILT_UP_DB
    return level
