"""Functions whose gradients are right, and planted bugs. The benchmark uses them too."""

import torch
import torch.nn.functional as F


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def with_backward(forward, backward):
    """An old-style autograd.Function: `backward(x, upstream)`."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, upstream):
            return backward(ctx.saved_tensors[0], upstream)

    return Custom


def one_element_off(function, index, factor=1.05):
    def backward(x, upstream):
        with torch.enable_grad():
            gradient = torch.autograd.grad(function(leaf := x.detach().requires_grad_()), leaf, upstream)[0].clone()
        gradient.view(-1)[index] *= factor
        return gradient

    return with_backward(function, backward).apply


X, W = normal(6, 6), normal(6, 6, seed=1)
POSITIVE, UNIT = X.abs() + 0.01, X.tanh() * 0.99
_ANYWHERE = "sin cos tan tanh sinh cosh atan asinh exp expm1 erf erfc sigmoid abs square sum mean std var max det"
_LAYERS = "relu gelu silu elu selu mish softplus logsigmoid hardtanh hardswish leaky_relu softsign normalize glu"
RIGHT = {
    **{name: (getattr(torch, name), X) for name in _ANYWHERE.split()},
    **{name: (getattr(F, name), X) for name in _LAYERS.split()},
    **{name: (getattr(torch, name), POSITIVE) for name in "log log1p sqrt rsqrt reciprocal lgamma digamma".split()},
    **{name: (getattr(torch, name), UNIT) for name in "asin acos atanh erfinv".split()},
    **{name: (getattr(torch.linalg, name), X) for name in "inv svdvals slogdet qr".split()},
    "softmax": (lambda x: x.softmax(-1), X),
    "logsumexp": (lambda x: x.logsumexp(0), X),
    "prod": (lambda x: x.prod(0), X),
    "cumprod": (lambda x: x.cumprod(1), X),
    "sort": (lambda x: x.sort(), X),
    "fft": (torch.fft.rfft, X),
    "layer_norm": (lambda x: F.layer_norm(x, (6,)), X),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x @ W, x, is_causal=True), X),
    "cross_entropy": (lambda x: F.cross_entropy(x, torch.arange(6)), X),
    "conv": (lambda x: F.conv2d(x[None, None], W[None, None, :3, :3]), X),
    "cholesky": (lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(6)), X),
    # Hard for finite differences.
    "relu at zero": (torch.relu, X.round()),
    "relu beside zero": (torch.relu, X * 1e-6),
    "log near its edge": (torch.log, POSITIVE * 1e-8),
    "square of large values": (torch.square, X * 1e6),
    "fast oscillation": (lambda x: (1e5 * x).sin(), X),
    "sine far out": (torch.sin, X * 1e6),
    "large offset": (lambda x: x.sin() + 1e7, X),
    "float32 inside": (lambda x: x.float().tanh() @ W.float(), X),
    "dropout": (F.dropout, X),
    "in place": (lambda x: (x * 1).mul_(3).tanh_(), X),
    "masked": (lambda x: x.masked_fill(W > 0.5, -torch.inf), X),
}

BUGS = {
    "wrong_sign": (with_backward(torch.cos, lambda x, up: up * x.sin()).apply, X),
    "constant_factor": (with_backward(torch.square, lambda x, up: up * x).apply, X),
    "transposed": (with_backward(lambda w: X @ w, lambda w, up: up.T @ X).apply, W),
    "zero": (with_backward(lambda x: x.softmax(-1), lambda x, up: 0 * x).apply, X),
    "upstream_ignored": (with_backward(lambda x: x**3, lambda x, up: 3 * x**2).apply, X),
    "not_finite": (lambda x: torch.where(x > 0, x.sqrt(), x), X),
    "half a percent": (with_backward(torch.exp, lambda x, up: up * x.exp() * 1.005).apply, X),
    "tanh approximation": (with_backward(F.gelu, lambda x, up: up * (1.702 * x).sigmoid()).apply, X),
    "one element": (one_element_off(torch.tanh, 17), X),
    "one element of 4,096": (one_element_off(torch.sin, 2222), normal(64, 64)),
    "tiny and wrong": (with_backward(lambda x: 1e-9 * x**2, lambda x, up: 1e-9 * up * x).apply, X),
    "partly detached": (lambda x: x / x.detach().norm(), X),
}
