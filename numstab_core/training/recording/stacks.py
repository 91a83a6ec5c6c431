"""What other training stacks do with the loss scale and the gradients: DeepSpeed's engine, and sharded weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.private import is_flattened_by_fsdp
from numstab_core.results.training.update_links import Handover


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def is_deepspeed_engine(module: nn.Module) -> bool:
    return hasattr(type(module), "get_global_grad_norm") and hasattr(type(module), "was_step_applied")


class EngineStep:
    """One step of a DeepSpeed engine. Make it before the update.

    The engine scales the loss itself, and moves the gradients off the weights, so only it knows their norm.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.losses: list[float] = []  # before it scales them
        self._skipped_before = engine.skipped_steps
        self.scale = float(engine.optimizer.loss_scale) if engine.fp16_enabled() else None

    def add_loss(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True, **_: Any) -> None:
        """Take the arguments of the engine's `backward`."""
        parts = self._engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        self.losses.append(float(loss.detach()) / parts)

    def handover(self, scaled_loss: float) -> Handover | None:
        """Compare the scale that the engine took off the gradients with the one that it had put on the loss."""
        norm, loss = self.gradient_norm(), sum(self.losses)
        if not (self.scale and norm and loss and scaled_loss and math.isfinite(norm * scaled_loss)):
            return None
        computed = norm * self.scale * loss / scaled_loss
        return Handover(computed, applied=norm, scale=self.scale, before_unscaling=computed, is_carried_over=False)

    def learning_rate(self) -> float | None:
        return max((float(rate) for rate in self._engine.get_lr()), default=None)

    def gradient_norm(self) -> float | None:
        """Return the norm before clipping, which is infinite if the step was skipped. None if it was not computed."""
        engine = self._engine
        if engine.skipped_steps > self._skipped_before:
            return math.inf
        norm = engine.get_global_grad_norm() if engine.was_step_applied() else None
        if norm is None or norm <= 0:  # 0 is where it starts, and -1 stands for NaN
            return None
        is_still_scaled = type(engine.optimizer).__name__ == "FP16_UnfusedOptimizer"
        return float(norm) / (self.scale or 1.0) if is_still_scaled else float(norm)


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "placements") or is_flattened_by_fsdp(weight)


def copies_of(weight: Tensor, world_size: int) -> float:
    """Return how many ranks hold the same part of a weight as this one. It is NaN where that cannot be told."""
    if is_flattened_by_fsdp(weight):  # such a weight does not say how it is split
        return math.nan
    placed: Any = weight
    placements = getattr(placed, "placements", ())
    shards = math.prod(placed.device_mesh.size(axis) for axis, on in enumerate(placements) if not on.is_replicate())
    return world_size / shards


def unwrapped_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside Accelerate's or DeepSpeed's wrapper, which is what torch's hooks are given."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
