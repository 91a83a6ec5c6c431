"""Finds the parts of a model that no input has reached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from numstab_core.engine import name_guesses
from numstab_core.engine.module_names import lineage
from numstab_core.rules.running.reach import IdlePart, Reach


@dataclass(frozen=True)
class WeightUse:
    """Which of a model's weights a run has left idle."""

    sizes: Mapping[str, int]  # of all of them, by name
    matrices: frozenset[str]
    idle: frozenset[str]

    def together_with(self, other: "WeightUse") -> "WeightUse":
        """The use in this run and another one of the same model."""
        return WeightUse(self.sizes, self.matrices, self.idle & other.idle)


def reach_of(use: WeightUse) -> Reach:
    """Groups the idle weights by the outermost module in which all are idle."""
    running = {module for name in use.sizes.keys() - use.idle for module in lineage(name)} | {""}
    weights_by_part: dict[str, list[str]] = {}
    for name in filter(use.idle.__contains__, use.sizes):
        part = [module for module in lineage(name) if module not in running][-1]
        weights_by_part.setdefault(part, []).append(name)
    parts = [_idle_part(name, weights, use) for name, weights in weights_by_part.items()]
    return Reach(sorted(parts, key=lambda part: -part.share))


def _idle_part(name: str, weights: Sequence[str], use: WeightUse) -> IdlePart:
    return IdlePart(
        name=name,
        share=sum(use.sizes[weight] for weight in weights) / max(sum(use.sizes.values()), 1),
        matrices=len(use.matrices.intersection(weights)),
        is_expert=name_guesses.belongs_to_experts(name),
        is_spare=name_guesses.is_often_unused(name),
    )
