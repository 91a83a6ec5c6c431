"""Follows an update all the way round: from the gradient to the optimizer, the weights, and the next forward pass."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from numstab_core.backends.torch.graphs import nodes_from
from numstab_core.backends.torch.private import saved_factors
from numstab_core.numerics.formats import FP16
from numstab_core.results.training.update_links import Handover, Links, SomeWeights
from numstab_core.training.recording.failures.fault_notes import Norms, gradient_norms
from numstab_core.training.recording.measuring.update_sampling import picked
from numstab_core.training.recording.watched_layers import WatchedLayers, WatchedTensor

_INTERVAL = 5  # steps. A broken link stays broken, so few of them need to be followed.
# Autograd's names for ops that share their operand's memory, and so see every update.
_VIEW = re.compile("(T|Transpose|View|UnsafeView|Slice|Select|Split.*|AsStrided|Expand|Permute|.*queeze|Alias)Backward")


@dataclass
class _Weight:
    """What is known of one weight so far."""

    watched: WatchedTensor
    tensor: Tensor
    sample: Tensor | None = None
    moves: int = 0  # how often its sample has been seen to change
    waiting_since: int | None = None  # the step at which it had a gradient that has not moved it yet
    has_run: bool = False
    has_had_gradient: bool = False


@dataclass
class _FollowedStep:
    """What has been seen of the step that is being followed."""

    uncleared: set[WatchedTensor] | None = None  # those that had a gradient at the start of each backward pass
    unscalings: dict[int, tuple[Norms, float]] = field(default_factory=dict)  # what each optimizer had, and the scale
    product_peak: float = 0.0
    handovers: list[Handover] = field(default_factory=list)
    stale: dict[int, str] = field(default_factory=dict)  # the op that made each weight's old copy, by the weight's id


class UpdateFollower:
    """Measures the Links of every fifth step. The StepObserver tells it what happens in all of them."""

    def __init__(self, layers: WatchedLayers) -> None:
        self._layers = layers
        self._weights = {id(tensor): _Weight(watched, tensor) for watched, tensor in layers.parameters}
        self._longest_wait = 0  # in steps, from a gradient to the move that it did bring
        self._steps = 0  # that have ended
        self._now: _FollowedStep | None = _FollowedStep()
        self._last_updates: dict[int, int] = {}  # the step of each optimizer's, by its id

    def before_backward(self, losses: Sequence[Tensor]) -> None:
        now = self._now
        if now is None:
            return
        uncleared = {watched for watched, norm in gradient_norms(self._layers).items() if norm > 0}
        if now.uncleared is None:
            self._sample_weights()
        now.uncleared = uncleared if now.uncleared is None else now.uncleared & uncleared
        nodes = list(nodes_from(loss.grad_fn for loss in losses))
        now.stale |= self._stale_copies(nodes)
        now.product_peak = max(now.product_peak, *map(_peak_beyond_fp16, nodes), 0.0)

    def _sample_weights(self) -> None:
        for weight in self._weights.values():
            if weight.tensor.requires_grad:
                sample = picked(weight.tensor)
                if weight.sample is None or not _is_same(sample, weight.sample):
                    weight.sample = sample.clone()
                    weight.moves += 1
                    if weight.waiting_since is not None:
                        self._longest_wait = max(self._longest_wait, self._steps - weight.waiting_since)
                    weight.waiting_since = None

    def _stale_copies(self, nodes: list[Any]) -> dict[int, str]:
        """Find the ops on a weight that were in an earlier step's graph too, although the weight has moved since."""
        stale = {}
        for node in nodes:
            for source, _ in node.next_functions:
                weight = self._weights.get(id(getattr(source, "variable", None)))
                if weight is None:
                    continue
                moves_when_first_seen = node.metadata.setdefault(f"numstab {id(weight)}", weight.moves)
                if moves_when_first_seen != weight.moves and not _VIEW.match(node.name()):
                    stale[id(weight.tensor)] = node.name()
        return stale

    def after_backward(self, norms: Norms) -> None:
        is_usable = self._now is not None and all(map(math.isfinite, norms.values()))
        for weight in self._weights.values():
            gradient = weight.tensor.grad
            if gradient is not None:
                weight.has_had_gradient = True
                if is_usable and weight.waiting_since is None and picked(gradient).any():
                    weight.waiting_since = self._steps

    def before_unscaling(self, optimizer: Optimizer, scaler: Any) -> None:
        if self._now:
            self._now.unscalings[id(optimizer)] = (gradient_norms(self._layers), float(scaler.get_scale()))

    def before_update(self, optimizer: Optimizer, computed: Norms, scale: float | None) -> None:
        """Compare the gradients that the optimizer is about to take with those `computed`, which carry the `scale`."""
        follows_an_update = self._last_updates.get(id(optimizer)) == self._steps - 1
        self._last_updates[id(optimizer)] = self._steps
        now = self._now
        if now is None:
            return
        held = {self._weights[key].watched for key in _held_by([optimizer]) if key in self._weights} & computed.keys()

        def total(norms: Norms) -> float:
            return math.hypot(*(norms.get(watched, 0.0) for watched in held))

        if not 0 < total(computed) < math.inf:
            return
        applied = total(gradient_norms(self._layers))
        unit = scale or 1.0
        scaled = None
        fused_scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales as it updates
        if id(optimizer) in now.unscalings:
            norms, scale = now.unscalings[id(optimizer)]
            scaled = total(norms)
        elif fused_scale is not None:
            scale = float(fused_scale)
            scaled, applied = applied, applied / scale
        now.handovers.append(
            Handover(
                computed=total(computed) / unit,
                applied=applied,
                scale=scale,
                before_unscaling=None if scaled is None else scaled / unit,
                is_carried_over=follows_an_update and bool(held & (now.uncleared or set())),
            )
        )

    def end_step(self, optimizers: Sequence[Optimizer], modules_run: set[str]) -> Links | None:
        """Return the step's links, if it was followed."""
        links = self._links(self._now, optimizers, modules_run) if self._now else None
        self._steps += 1
        if links:
            self._layers.follow_replaced_weights()
            self._weights = {
                id(tensor): self._weights.get(id(tensor)) or _Weight(watched, tensor)
                for watched, tensor in self._layers.parameters
            }
        self._now = None if self._steps % _INTERVAL else _FollowedStep()
        return links

    def _links(self, now: _FollowedStep, optimizers: Sequence[Optimizer], modules_run: set[str]) -> Links:
        held_ids = _held_by(optimizers)
        trained = [weight for weight in self._weights.values() if weight.tensor.requires_grad]
        for weight in trained:
            weight.has_run |= weight.watched.module in modules_run
        held = [weight for weight in trained if id(weight.tensor) in held_ids]
        # A loop may accumulate gradients over many calls of `step`.
        longest_wait = max(_INTERVAL, self._steps / 10, 2 * self._longest_wait)
        still = [
            weight
            for weight in trained
            if weight.waiting_since is not None and self._steps - weight.waiting_since >= longest_wait
        ]
        unreached = [weight for weight in held if self._steps and not weight.has_had_gradient and weight.moves <= 1]
        starved = [weight for weight in unreached if weight.has_run or len(unreached) == len(held)]
        return Links(
            follows_weights=any(weight.has_had_gradient for weight in trained),
            handovers=now.handovers,
            without_gradient=_some_of(starved, held),
            without_optimizer=_some_of([weight for weight in still if id(weight.tensor) not in held_ids], trained),
            unmoved=_some_of([weight for weight in still if id(weight.tensor) in held_ids], trained),
            stale=_some_of([weight for weight in trained if id(weight.tensor) in now.stale], trained),
            is_cast_stale=any(op.startswith("ToCopy") for op in now.stale.values()),
            product_peak=now.product_peak,
        )


def _is_same(sample: Tensor, earlier: Tensor) -> bool:
    return sample.device == earlier.device and torch.equal(sample, earlier)


def _held_by(optimizers: Sequence[Optimizer]) -> set[int]:
    """Return the ids of the weights that the optimizers hold."""
    return {id(weight) for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}


def _peak_beyond_fp16(node: Any) -> float:
    """Return the peak of a product of two activations, such as attention's scores, if fp16 cannot hold it, or else 0.

    No module gives it as its output. It is computed again only if the lengths of its factors allow so large a value.
    """
    factors = saved_factors(node)
    if factors is None or not all(factor.numel() for factor in factors):
        return 0.0
    left, right = (factor.float() for factor in factors)
    with torch.autocast(left.device.type, enabled=False):
        if left.norm(dim=-1).max() * right.norm(dim=-2).max() <= FP16.largest:
            return 0.0
        peak = max(float((rows @ columns).abs().max()) for rows, columns in zip(left, right, strict=True))
    return peak if peak > FP16.largest else 0.0


def _some_of(some: list[_Weight], among: list[_Weight]) -> SomeWeights | None:
    values = sum(weight.tensor.numel() for weight in some)
    if not values:
        return None
    first = some[0].watched
    share = values / sum(weight.tensor.numel() for weight in among)
    return SomeWeights(name=first.name, module=first.module, tensors=len(some), share=share)
