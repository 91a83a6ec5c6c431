"""The offline example: a small byte-level transformer with flaws that real checkpoints have.

The weights are random, and made with NumPy alone, so that opening the example does not load torch.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import FORMATS

LABEL = "Example transformer"
VOCABULARY = 256  # a token is a byte
CONTEXT = 128  # tokens
WIDTH = 64
HIDDEN = 192  # the width inside each MLP
LAYERS = 6
HEADS = 4


def example_weights() -> dict[str, NDArray[np.float32]]:
    """The example's weights by name, which are the same at every call."""
    random = np.random.default_rng(0)

    def matrix(rows: int, columns: int, std: float | None = None) -> NDArray[np.float32]:
        return random.normal(0, std or columns**-0.5, (rows, columns)).astype(np.float32)

    def norm_gain() -> NDArray[np.float32]:
        return random.lognormal(0, 0.25, WIDTH).astype(np.float32)

    weights = {
        "embed_tokens.weight": matrix(VOCABULARY, WIDTH, std=1),
        "embed_positions.weight": matrix(CONTEXT, WIDTH, std=0.3),
    }
    for layer in range(LAYERS):
        block = {
            "attn_norm.weight": norm_gain(),
            "attn.qkv.weight": matrix(3 * WIDTH, WIDTH),
            "attn.out.weight": matrix(WIDTH, WIDTH),
            "mlp_norm.weight": norm_gain(),
            "mlp.up.weight": matrix(HIDDEN, WIDTH),
            "mlp.up.bias": matrix(1, HIDDEN, std=0.05)[0],
            "mlp.down.weight": matrix(WIDTH, HIDDEN),
        }
        weights |= {f"layers.{layer}.{name}": values for name, values in block.items()}
    weights |= {"norm.weight": norm_gain(), "lm_head.weight": matrix(VOCABULARY, WIDTH)}

    # A bias that was frozen at its initial value.
    weights["layers.0.mlp.up.bias"][:] = 0
    # An attention layer that weight decay has all but switched off: it sinks into fp16's subnormals.
    weights["layers.1.attn.out.weight"] *= 2e-5
    # A block whose scale drifted upwards in bf16 training, where nothing stops it. Its weights fit fp16,
    # but one output channel does not, and the norm's gain is past e4m3's largest value.
    weights["layers.4.mlp_norm.weight"] *= 400
    weights["layers.4.mlp.down.weight"][7] *= 150
    return weights


def faulty_export() -> dict[str, NDArray[Any]]:
    """The example in bf16, as saved from a wrapped model by an exporter that transposes one square matrix."""
    weights = example_weights()
    weights["layers.3.attn.out.weight"] = weights["layers.3.attn.out.weight"].T
    return {f"module.{name}": values.astype(FORMATS["bf16"].dtype) for name, values in weights.items()}
