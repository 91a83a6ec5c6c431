"""RoPE's settings, between a config of transformers and a GGUF file."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DEFAULT_BASE = 10_000.0
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
ROPE_KEYS = (
    *("rope.freq_base", "rope.freq_base_swa", "rope.scaling.finetuned"),
    *("rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"),
)

RopeFactors = NDArray[np.float32] | None  # by which llama.cpp divides each frequency


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def rope_settings(config: Any) -> dict[str, Any]:
    """The file's settings for a config's RoPE. What they cannot say is left out, and `rope_as_run` then differs."""
    parameters = getattr(config, "rope_parameters", None)
    if not parameters:
        return {}
    main = parameters.get("full_attention", parameters)
    settings = {"rope.dimension_count": head_size(config), "rope.freq_base": float(main["rope_theta"])}
    if "sliding_attention" in parameters:
        settings["rope.freq_base_swa"] = float(parameters["sliding_attention"]["rope_theta"])
    if main["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": main["rope_type"], "rope.scaling.factor": float(main["factor"])}
    if main["rope_type"] == "yarn":
        settings["rope.scaling.original_context_length"] = main[_ORIGINAL_CONTEXT]
    return settings


def rope_factors(config: Any) -> RopeFactors:
    """Llama 3's scaling, which a file holds as a tensor. None for any other."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") != "llama3":
        return None
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    plain = parameters["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
    return np.asarray(plain / scaled.numpy(), np.float32)


def rope_as_run(settings: dict[str, Any], factors: RopeFactors, config: Any) -> dict[str, Any]:
    """The `rope_parameters` with which transformers rotates as llama.cpp does for this file.

    Where that is what `config` does already, they are the config's own.
    """
    own = config.rope_parameters
    main = _scaling_as_run(settings, factors, config)
    main["rope_theta"] = settings.get("rope.freq_base", _DEFAULT_BASE)
    if "sliding_attention" not in own:
        return _own_if_same(own, main)
    sliding = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", _DEFAULT_BASE)}
    by_layer = {"full_attention": main, "sliding_attention": sliding}
    return {kind: _own_if_same(own[kind], parameters) for kind, parameters in by_layer.items()}


def _scaling_as_run(settings: dict[str, Any], factors: RopeFactors, config: Any) -> dict[str, Any]:
    kind, factor = settings.get("rope.scaling.type", "linear"), settings.get("rope.scaling.factor") or 1.0
    context = settings.get("rope.scaling.original_context_length", settings.get("context_length"))
    if kind == "yarn" and factor != 1:
        return {"rope_type": "yarn", "factor": factor, _ORIGINAL_CONTEXT: context}
    factor = 1.0 if kind == "none" else factor
    if factors is None:
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    expected = rope_factors(config)
    if expected is not None and expected.shape == factors.shape and np.allclose(factor * factors, expected, rtol=1e-4):
        return dict(config.rope_parameters)
    divisors = (factor * factors).tolist()
    any_divisors = {"short_factor": divisors, "long_factor": divisors, "attention_factor": 1.0, "factor": 1.0}
    return {"rope_type": "longrope", **any_divisors, _ORIGINAL_CONTEXT: context}


def _own_if_same(own: dict[str, Any], as_run: dict[str, Any]) -> dict[str, Any]:
    without_effect = {"partial_rotary_factor": 1.0, "beta_fast": 32, "beta_slow": 1, "truncate": True}
    in_effect = {
        name: value
        for name, value in own.items()
        if name in as_run or not (name == "type" or value in (None, without_effect.get(name)))
    }
    is_same = in_effect.keys() == as_run.keys() and all(are_same(own[name], as_run[name]) for name in as_run)
    return own if is_same else as_run


def are_same(setting: Any, stored: Any) -> bool:
    """Whether a file's setting is this one. It stores fractions in fp32."""
    if isinstance(stored, float) and isinstance(setting, int | float):
        return math.isclose(setting, stored, rel_tol=1e-6)
    return bool(setting == stored)
