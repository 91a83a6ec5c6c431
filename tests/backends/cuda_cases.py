"""Ops that CUDA runs in its own way, and a way to run any function as a CPU emulates CUDA."""

import torch
import torch.nn.functional as F

from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.engine.precision import expand_recipe

_UNARY = """abs acos arccos arcsin asin atan cos cosh erf erfinv exp exp2 expm1 log log1p log2 log10 mean norm
    prod reciprocal relu rsqrt sigmoid sin sinh sqrt square std sum tan tanh trapezoid var""".split()
_BINARY = "add atan2 cdist dist matmul maximum mm mul pow".split()
AUTOCAST = {name: getattr(torch, name) for name in _UNARY}
AUTOCAST |= {name: lambda x, name=name: getattr(torch, name)(x, x) for name in _BINARY}
AUTOCAST |= {name: getattr(F, name) for name in "gelu silu softplus normalize logsigmoid".split()}
AUTOCAST |= {
    name: lambda x, name=name: getattr(F, name)(x, x)
    for name in "linear mse_loss l1_loss cosine_similarity pairwise_distance cross_entropy".split()
}
AUTOCAST |= {
    name: lambda x, name=name: getattr(torch, name)(x, 1) for name in "softmax cumsum cumprod logsumexp".split()
}
AUTOCAST |= {f"special.{name}": getattr(torch.special, name) for name in "expm1 log1p erfinv expit".split()}
AUTOCAST |= {
    f"special.{name}": lambda x, name=name: getattr(torch.special, name)(x, 1)
    for name in "softmax log_softmax logsumexp".split()
}
AUTOCAST |= {
    "linalg.matmul": lambda x: torch.linalg.matmul(x, x),
    "linalg.matrix_power": lambda x: torch.linalg.matrix_power(x, 2),
    "matrix_power": lambda x: x.matrix_power(2),
    "einsum": lambda x: torch.einsum("ij,jk", x, x),
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "reflected division": lambda x: 1 / x,
}


def _first_row(x):
    """An index that sends all of x along its second axis to position 0."""
    return torch.zeros(x.shape[1], dtype=torch.long, device=x.device)


def _near_one(x):
    return 1 + (x - 0.5) / 32


def _scatter_reduce(reduction, include_self):
    def function(x):
        terms = _near_one(x) if reduction == "prod" else x
        index = torch.zeros_like(x).long()
        return x.new_ones(2, 1, 8).scatter_reduce(1, index, terms, reduction, include_self=include_self)

    return function


# Each takes uniform values of the shape (2, 2048, 8).
RUNNING_TOTALS = {
    "cumsum": lambda x: x.cumsum(1),
    "cumsum along the last axis": lambda x: x.mT.contiguous().cumsum(-1),
    "cumsum of a vector": lambda x: x.flatten().cumsum(0),
    "cumprod": lambda x: _near_one(x).cumprod(1),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "index_add": lambda x: x.new_zeros(2, 1, 8).index_add(1, _first_row(x), x),
    "index_reduce": lambda x: x.new_zeros(2, 1, 8).index_reduce(1, _first_row(x), x, "mean"),
    "scatter_add": lambda x: x.new_zeros(2, 1, 8).scatter_add(1, torch.zeros_like(x).long(), x),
    "scatter": lambda x: x.new_zeros(2, 1, 8).scatter(1, torch.zeros_like(x).long(), 0.5, reduce="add"),
}
RUNNING_TOTALS |= {
    f"scatter_reduce {reduction}, {include_self=}": _scatter_reduce(reduction, include_self)
    for reduction in ("sum", "mean", "prod")
    for include_self in (True, False)
}
# A GPU should lose no more on these than the emulation does. They take the same values.
WORSE_ON_A_CPU = {
    "add": lambda x: (x - 1) * 100 + 100.3,
    "prod": lambda x: _near_one(x).prod(1),
    "log_softmax": lambda x: x.flatten().log_softmax(0),
    "conv_transpose1d": lambda x: F.conv_transpose1d(x[:1, None, :, 0], x[1:, None, :500, 0]),
}


def cancelling_factors(size):
    """Inputs and a weight that 16 bits hold exactly. Each sum rises to about 512 * size, and falls back to near 0."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(1, 3, (16, 512), generator=generator).float().repeat(1, 2)
    weight = torch.cat([torch.full((8, 512), size), torch.full((8, 512), -size)], 1).float()
    weight[:, ::64] = torch.randint(-8, 8, (8, 16), generator=generator).float()
    return x, weight


def emulated(function, x, format="fp16", recipe="cast"):
    with UnderPrecision(expand_recipe(recipe, format), torch.device("cpu")).watching(torch.nn.Identity()):
        return function(x)


def sqnr(true, found):
    true = true.double().cpu()
    return float(10 * torch.log10(true.square().sum() / (true - found.double().cpu()).square().sum()))
