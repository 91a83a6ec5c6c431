"""Ops to run under autocast, and a way to run any function as a CPU emulates CUDA."""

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


def emulated(function, x, format="fp16", recipe="cast"):
    with UnderPrecision(expand_recipe(recipe, format), torch.device("cpu")).watching(torch.nn.Identity()):
        return function(x)


def sqnr(true, found):
    true = true.double().cpu()
    return float(10 * torch.log10(true.square().sum() / (true - found.double().cpu()).square().sum()))
