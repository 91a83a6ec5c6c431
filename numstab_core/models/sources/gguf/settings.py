"""A model's settings, between a config of transformers and a GGUF file.

`settings_for` writes them, and `run_by` says what llama.cpp makes of them. A file is faithful if that changes nothing.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed
from numstab_core.files.llama_cpp.architectures import architecture_for
from numstab_core.files.readers.gguf_model import ARCHITECTURE, GgufMetadata
from numstab_core.models.sources.gguf.rope import (
    ROPE_KEYS,
    RopeFactors,
    are_same,
    head_size,
    rope_as_run,
    rope_settings,
)

CONTEXT = "max_position_embeddings"
# A file's keys, each with the names that configs have for it.
_SIZES = {
    "block_count": ("num_hidden_layers",),
    "embedding_length": ("hidden_size",),
    "feed_forward_length": ("intermediate_size",),
    "attention.head_count": ("num_attention_heads",),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "expert_count": ("num_experts", "num_local_experts"),
    "expert_feed_forward_length": ("moe_intermediate_size",),
}
_SETTINGS = {
    "context_length": (CONTEXT,),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_epsilon",),
    "expert_used_count": ("num_experts_per_tok",),
}
_GEMMA_KEYS = ("attention.sliding_window", "attention.sliding_window_pattern", "final_logit_softcapping")
_GEMMA_PERIOD = 6  # layers, of which the last attends to everything
_GEMMA_27B_BLOCKS = 62  # by which llama.cpp knows the one size whose attention is scaled differently
# What llama.cpp does in each architecture, whatever the file says.
_FIXED: dict[str, dict[str, Any]] = {
    "llama": {"hidden_act": "silu"},
    "qwen2": {"hidden_act": "silu"},
    "qwen3": {"hidden_act": "silu", "attention_bias": False},
    "qwen3moe": {"hidden_act": "silu", "attention_bias": False, "norm_topk_prob": True, "decoder_sparse_step": 1},
    "gemma3": {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False, "attn_logit_softcapping": None},
    "gpt2": {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
}
_SAME_FUNCTIONS = ({"silu", "swish"}, {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"})


@dataclass(frozen=True)
class SettingsAsRun:
    """What llama.cpp makes of a file's settings, in the terms of the original's config."""

    config: Any
    changes: dict[str, tuple[Any, Any]]  # by the config's name for it, the original's value and the file's
    unknown: str = ""  # a clause on what numstab does not understand, if anything

    def check_sizes(self, label: str) -> None:
        """Raise NumstabError if the file `label` is of a model with other sizes."""
        for name in (name for names in _SIZES.values() for name in names if name in self.changes):
            original, stored = self.changes[name]
            raise NumstabError(
                f"{label} is of another model: its {name} is {stored}, and the original's is {original}."
            )


def settings_for(config: Any, architecture: str) -> GgufMetadata:
    """The settings of a file in this architecture, for the config of a language model."""
    settings = {key: getattr(config, _name_in(config, names), None) for key, names in (_SIZES | _SETTINGS).items()}
    settings |= rope_settings(config)
    settings["attention.key_length"] = settings["attention.value_length"] = head_size(config)
    window = getattr(config, "sliding_window", None)
    if architecture == "gpt2":
        settings["feed_forward_length"] = config.n_inner or 4 * config.hidden_size
    elif architecture == "gemma3":
        period = [*config.layer_types, "full_attention"].index("full_attention") + 1
        settings |= dict(zip(_GEMMA_KEYS, (window, period, config.final_logit_softcapping), strict=True))
    elif window:  # llama.cpp has no window here, which is the same thing as long as a text fits in it
        settings["context_length"] = min(config.max_position_embeddings, window)
    typed = {f"{architecture}.{key}": _typed(key, value) for key, value in settings.items() if value is not None}
    return {ARCHITECTURE: architecture} | typed


def _typed(key: str, value: Any) -> Any:
    if isinstance(value, str):
        return value
    return np.float32(value) if isinstance(value, float) or key.endswith(("epsilon", "capping")) else np.uint32(value)


def _name_in(config: Any, names: tuple[str, ...]) -> str:
    return next((name for name in names if hasattr(config, name)), "")


def run_by(metadata: GgufMetadata, factors: RopeFactors, original: Any) -> SettingsAsRun:
    """A copy of the original's config, changed so that transformers computes what llama.cpp would with this file."""
    architecture = metadata[ARCHITECTURE]
    prefix = f"{architecture}."
    settings = {
        key.removeprefix(prefix): float(str(value)) if isinstance(value, np.floating) else np.asarray(value).tolist()
        for key, value in metadata.items()
        if key.startswith(prefix)
    }
    config = copy.deepcopy(original)
    text = config.get_text_config()
    is_known = architecture_for(text.model_type) == architecture
    if is_known and "attention.head_count" in settings and "embedding_length" in settings:
        heads = settings["attention.head_count"]
        settings.setdefault("attention.head_count_kv", heads)
        settings.setdefault("attention.key_length", settings["embedding_length"] // heads)
    values = {
        _name_in(text, names): settings[key]
        for key, names in (_SIZES | _SETTINGS if is_known else _SETTINGS).items()
        if _name_in(text, names) and key in settings
    }
    if is_known:
        values |= _as_run(architecture, settings, factors, text)
        unknown = _not_understood(architecture, settings, text)
    else:
        rope, base = getattr(text, "rope_parameters", None) or {}, settings.get("rope.freq_base")
        if base and not are_same(rope.get("rope_theta", base), base):
            values["rope_parameters"] = rope | {"rope_theta": base}
        unknown = f"not all of them are known for the architecture {architecture:.40}"
    changes = {name: (getattr(text, name, None), value) for name, value in values.items()}
    changes = {name: pair for name, pair in changes.items() if not _have_same_effect(*pair)}
    for name, (_, value) in changes.items():
        setattr(text, name, value)
    return SettingsAsRun(config, changes, unknown)


def _as_run(architecture: str, settings: dict[str, Any], factors: RopeFactors, config: Any) -> dict[str, Any]:
    """The values that do not simply stand in the file: its RoPE and windows, and what llama.cpp has built in."""
    values = dict(_FIXED[architecture])
    if architecture == "gpt2":
        return values
    values["rope_parameters"] = rope_as_run(settings, factors, config)
    layers = config.num_hidden_layers
    if architecture == "gemma3":
        window, period, cap = (settings.get(key) for key in _GEMMA_KEYS)
        period = (period if isinstance(period, int) else _GEMMA_PERIOD) if window else 1
        is_full = [period and number % period == 0 for number in range(1, layers + 1)]
        is_27b = layers == _GEMMA_27B_BLOCKS
        return values | {
            "sliding_window": window or config.sliding_window,
            "layer_types": ["full_attention" if full else "sliding_attention" for full in is_full],
            "final_logit_softcapping": cap or None,
            "query_pre_attn_scalar": config.hidden_size // config.num_attention_heads if is_27b else head_size(config),
            "use_bidirectional_attention": False,
        }
    window = getattr(config, "sliding_window", None)
    if window and window < settings.get("context_length", 0):
        values["sliding_window"] = None
        if hasattr(config, "layer_types"):
            values["layer_types"] = ["full_attention"] * layers
    if architecture == "qwen3moe":
        values["mlp_only_layers"] = []
    return values


def _not_understood(architecture: str, settings: dict[str, Any], config: Any) -> str:
    needed = (key for key, names in (_SIZES | _SETTINGS).items() if _name_in(config, names))
    missing = [key for key in needed if key not in settings]
    if missing:
        return f"the file lacks {listed(missing)}, without which llama.cpp may not load it"
    others = [key for key, value in settings.items() if not _is_understood(key, value, architecture, config)]
    return f"numstab does not know what llama.cpp does with {listed(others):.200}" if others else ""


def _is_understood(key: str, value: Any, architecture: str, config: Any) -> bool:
    if key in ("rope.dimension_count", "attention.value_length"):
        return bool(value == head_size(config))
    if key == "rope.scaling.type":
        return value in ("none", "linear", "yarn")
    if key in _GEMMA_KEYS:
        return architecture == "gemma3" and not isinstance(value, list)
    return key in (*_SIZES, *_SETTINGS, *ROPE_KEYS, "vocab_size") or (key, value) == ("attention.causal", True)


def _have_same_effect(original: Any, stored: Any) -> bool:
    if isinstance(original, str) and isinstance(stored, str):
        return original == stored or any({original, stored} <= names for names in _SAME_FUNCTIONS)
    return are_same(original, stored) or not (original or stored)


def change_text(name: str, original: Any, stored: Any) -> tuple[str, str]:
    """The innermost setting that differs, and a clause on how it does."""
    if isinstance(original, dict) and isinstance(stored, dict):
        inner = next(
            key for key in ("rope_type", *original, *stored) if not are_same(original.get(key), stored.get(key))
        )
        return change_text(inner, original.get(inner), stored.get(inner))
    return name, f"llama.cpp takes it as {_value_text(stored)}, and the original's is {_value_text(original)}"


def _value_text(value: Any) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,.10g}"
    return "not set" if value is None else f"{value!s:.80}"
