"""What the plan asks of a search for fixes. There is one search for torch modules, and one for ONNX graphs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from numstab_core.analyses.plan.leads import Leads
from numstab_core.analyses.plan.saved_plan import FixKind
from numstab_core.engine.precision import Precision
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.results.sites import Site
from numstab_core.results.skipped import Skipped


@dataclass(frozen=True)
class Proposal:
    """A fix that a search believes in, or the nearest that it came. The plan then verifies it."""

    precision: Precision
    headroom_bits: float  # on the batches that the search looked at
    counted_sites: frozenset[Site] = frozenset()  # ops whose peaks on the other batches lower that headroom


class Description(NamedTuple):
    """A fix in words."""

    kind: FixKind
    summary: str
    modules: tuple[str, ...]


class FixSearch(Protocol):
    """Proposes fixes for one model in one format. It sees only the batches that are not held out."""

    @property
    def plain_cast(self) -> Precision:
        """The whole model in the format, which is where every search starts."""

    @property
    def fp32_bytes(self) -> int: ...

    @property
    def why_none(self) -> str:
        """After the last round, a clause that says why the search gave up, if it knows."""

    @property
    def overflow_in_reference(self) -> Site | None:
        """An op that the search has seen overflow in fp32 too."""

    @property
    def holds_input_by_input(self) -> bool:
        """Whether nearly every input must keep an SQNR's budget, and not only all of them together."""

    def with_enough_inputs(self, model: LoadedModel) -> tuple[LoadedModel, Skipped | None]:
        """The model with any inputs that can be added to too few, and what is still lacking for a fix to pass."""

    def rounds(self, leads: Leads) -> Iterator[list[Proposal]]:
        """Ever more cautious proposals. The plan stops asking after a round in which one is verified."""

    def describe(self, precision: Precision) -> Description: ...
