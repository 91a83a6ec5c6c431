"""Gives attention the same dropout mask in every run on a GPU."""

from contextlib import nullcontext
from typing import Any

from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

# The position of `dropout_p` among each function's arguments.
_DROPOUT_POSITIONS = {functional.scaled_dot_product_attention: 4, functional.multi_head_attention_forward: 10}


class UnfusedAttentionDropout(TorchFunctionMode):
    """While it is active, attention with dropout runs unfused, which draws its mask in fp32 whatever the type.

    Each fused kernel draws a mask of its own, and fp32 and 16 bits can get different kernels.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        with sdpa_kernel(SDPBackend.MATH) if _drops_attention_weights(func, args, kwargs) else nullcontext():
            return func(*args, **kwargs)


def _drops_attention_weights(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    position = _DROPOUT_POSITIONS.get(function)
    if position is None:
        return False
    probability = args[position] if position < len(args) else kwargs.get("dropout_p")
    return bool(probability and kwargs.get("training", True))
