"""Ready-made gradient checks for the dashboard: layers, losses and known bugs, as expressions that can be edited."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RandomValues:
    """An input that is drawn at random, as the form's fields describe it."""

    shape: str
    distribution: str = "normal"
    scale: float = 1.0


@dataclass(frozen=True)
class Preset:
    """What the gradient check's form is filled with."""

    expression: str
    inputs: dict[str, RandomValues | str]  # a string holds the numbers themselves, as a user would type them
    gradients: dict[str, str] = field(default_factory=dict)  # a hand-written backward, by the input's name


_X = RandomValues("8, 16")
_ROW = RandomValues("16")
_HEADS = RandomValues("2, 6, 8")

EXAMPLE_BUG = "Bug: softmax without its second term"
PRESETS = {
    "Log-sum-exp of a product": Preset("logsumexp(x @ w, -1)", {"x": _X, "w": RandomValues("16, 12")}),
    "Softmax, with a hand-written backward": Preset(
        "softmax(x, -1)", {"x": _X}, {"x": "out * (upstream - sum(upstream * out, -1, keepdim=True))"}
    ),
    "Layer norm": Preset("layer_norm(x, weight, bias)", {"x": _X, "weight": _ROW, "bias": _ROW}),
    "RMS norm": Preset("rms_norm(x, weight)", {"x": _X, "weight": _ROW}),
    "Causal attention": Preset("attention(q, k, v, is_causal=True)", {"q": _HEADS, "k": _HEADS, "v": _HEADS}),
    "GELU": Preset("gelu(x)", {"x": _X}),
    "Cross-entropy": Preset(
        "cross_entropy(x, target)", {"x": _X, "target": RandomValues("8", distribution="integers", scale=16.0)}
    ),
    "Convolution": Preset(
        "conv2d(x, w, padding=1)", {"x": RandomValues("1, 3, 8, 8"), "w": RandomValues("4, 3, 3, 3")}
    ),
    "ReLU at its kink": Preset("relu(x)", {"x": "-1, 0, 2"}),
    "Bug: wrong sign": Preset("cos(x)", {"x": _X}, {"x": "upstream * sin(x)"}),
    "Bug: a factor left out": Preset("x**2", {"x": _X}, {"x": "upstream * x"}),
    "Bug: transposed": Preset("x @ w", {"x": _X, "w": RandomValues("16, 16")}, {"w": "upstream.T @ x"}),
    "Bug: detached": Preset("tanh(detach(x))", {"x": _X}),
    "Bug: upstream ignored": Preset("x**3", {"x": _X}, {"x": "ones_like(upstream) * 3 * x**2"}),
    EXAMPLE_BUG: Preset("softmax(x, -1)", {"x": _X}, {"x": "upstream * out * (1 - out)"}),
    "Bug: NaN from a branch not taken": Preset("where(x > 0, sqrt(x), x)", {"x": "-2, 4"}),
}
