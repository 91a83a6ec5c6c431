"""The functions that an expression may call."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    scores = query @ key.mT / query.shape[-1] ** 0.5
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    result: Tensor = scores.softmax(-1) @ value
    return result


def _cross_entropy(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Cross-entropy that also takes class numbers as floats, which is how typed ones arrive."""
    return F.cross_entropy(logits, target if target.shape == logits.shape else target.round().long(), **options)


def _transpose(x: Tensor, *axes: Any) -> Tensor:
    """Swap two axes, as torch does. As in NumPy, a tuple gives the order of all axes, and no axes reverse it."""
    return x.transpose(*axes) if len(axes) == 2 else x.permute(*(axes or reversed(range(x.dim()))))


def _pairwise(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a function of two tensors so that either operand may be a number."""

    def apply(x: Any, y: Any) -> Tensor:
        like = x if isinstance(x, Tensor) else y
        return function(
            *(operand if isinstance(operand, Tensor) else torch.full_like(like, operand) for operand in (x, y))
        )

    return apply


def _extreme(reduction: Callable[..., Tensor], pairwise: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make `max` or `min`, which gives values alone, never indices. A whole number in second place is an axis."""

    def apply(x: Any, *rest: Any, **options: Any) -> Tensor:
        is_a_pair = bool(rest) and (isinstance(rest[0], Tensor | float) or not isinstance(x, Tensor))
        return _pairwise(pairwise)(x, *rest) if is_a_pair else reduction(x, *rest, **options)

    return apply


def _over_the_last_axis(norm: Callable[..., Tensor], eps: float) -> Callable[..., Tensor]:
    """Make a norm whose `normalized_shape` may be left out."""

    def apply(x: Tensor, *rest: Any, **options: Any) -> Tensor:
        if not (rest and isinstance(rest[0], tuple)) and "normalized_shape" not in options:
            rest = (x.shape[-1:], *rest)
        has_eps = any(isinstance(value, float) for value in rest)
        return norm(x, *rest, **(options if has_eps else {"eps": eps} | options))

    return apply


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name)
        for name in """abs sign floor ceil round sqrt rsqrt square reciprocal pow exp exp2 expm1 log log2 log10 log1p
        sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma sigmoid logit
        clamp clamp_min clamp_max where masked_fill sum mean var std prod amax amin logsumexp cumsum cumprod
        matmul dot outer trace diagonal triu tril flatten squeeze unsqueeze flip roll cat stack
        ones_like zeros_like detach t numel""".split()
    },
    **{
        name: getattr(F, name)
        for name in """relu leaky_relu elu gelu silu mish softplus logsigmoid hardtanh glu normalize cosine_similarity
        linear conv1d conv2d avg_pool2d max_pool2d mse_loss l1_loss smooth_l1_loss
        binary_cross_entropy_with_logits""".split()
    },
    **{name: _pairwise(getattr(torch, name)) for name in "atan2 hypot logaddexp maximum minimum".split()},
    **{name: getattr(Tensor, name) for name in "float double".split()},
    "transpose": _transpose,
    "reshape": Tensor.reshape,
    "permute": Tensor.permute,
    "max": _extreme(torch.amax, torch.maximum),
    "min": _extreme(torch.amin, torch.minimum),
    "norm": torch.linalg.vector_norm,
    "linalg_norm": torch.linalg.norm,  # which, as NumPy's does, takes two axes for a matrix
    "size": Tensor.size,
    "len": Tensor.__len__,
    "softmax": lambda x, dim=-1: x.softmax(dim),
    "log_softmax": lambda x, dim=-1: x.log_softmax(dim),
    "layer_norm": _over_the_last_axis(F.layer_norm, eps=1e-5),
    "rms_norm": _over_the_last_axis(F.rms_norm, eps=1e-6),
    "attention": _attention,
    "cross_entropy": _cross_entropy,
}
_ALIASES = {
    "clip": "clamp",
    "power": "pow",
    "absolute": "abs",
    "concatenate": "cat",
    "expit": "sigmoid",
    "view": "reshape",
}
_ALIASES |= {f"arc{name}": f"a{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()}
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _ALIASES.items()}
NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "ddof": "correction", "a_min": "min", "a_max": "max"}
KEYWORDS = frozenset(
    """dim keepdim eps min max p ord weight bias stride padding dilation groups kernel_size is_causal approximate
    reduction label_smoothing correction diagonal negative_slope beta alpha normalized_shape""".split()
)
