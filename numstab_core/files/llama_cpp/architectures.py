"""What llama.cpp's converter does to a model's tensors, by architecture. Reading and writing GGUF share this table."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.files.readers.gguf_model import ARCHITECTURE

Transform = Callable[[NDArray[Any]], NDArray[Any]]
Sizes = Mapping[str, int]  # a file's settings, without their architecture's prefix


class Change(NamedTuple):
    """One thing that the converter does to a tensor."""

    apply: Transform
    undo: Transform
    moves_only_rows: bool = False  # so it can be done to a tensor that is quantised already
    computes: bool = False  # in fp32, so that undoing it leaves a rounding error


ChangeFor = Callable[[Sizes], Change]

TRANSPOSED = Change(np.transpose, np.transpose)


def _regrouped(outer: int, inner: int, axis: int = 0, heads: int = 1, start: int = 0) -> Change:
    """In each of `heads` runs along an axis, from `start` on, swap two nested groupings of sizes `outer` and `inner`.

    A size of -1 is whatever the others leave. Then single elements are moved, and otherwise whole groups.
    """

    def swap(values: NDArray[Any], sizes: tuple[int, int]) -> NDArray[Any]:
        places = np.arange(values.shape[axis])
        grouped = places[start:].reshape(heads, *sizes, 1 if -1 in sizes else -1)
        return values.take(np.concatenate([places[:start], grouped.swapaxes(1, 2).ravel()]), axis)

    return Change(
        apply=lambda values: swap(values, (outer, inner)),
        undo=lambda values: swap(values, (inner, outer)),
        moves_only_rows=axis == 0,
    )


def _interleaved_queries(sizes: Sizes) -> Change:
    """llama.cpp rotates neighbouring channels, where transformers rotates the two halves of a head."""
    return _regrouped(2, -1, heads=sizes["attention.head_count"])


def _interleaved_keys(sizes: Sizes) -> Change:
    return _regrouped(2, -1, heads=sizes.get("attention.head_count_kv", sizes["attention.head_count"]))


def _tiled_values(sizes: Sizes, axis: int = 0, start: int = 0) -> Change:
    """Linear attention's value heads take turns among the key heads, where transformers groups them by key head."""
    key_heads = sizes["ssm.group_count"]
    return _regrouped(key_heads, sizes["ssm.time_step_rank"] // key_heads, axis, start=start)


def _tiled_after_keys(sizes: Sizes) -> Change:
    return _tiled_values(sizes, start=2 * sizes["ssm.group_count"] * sizes["ssm.state_size"])


def _plus_one(_sizes: Sizes) -> Change:
    return Change(lambda values: values + 1, lambda values: values - 1, computes=True)


def _negative_exponential(_sizes: Sizes) -> Change:
    return Change(lambda values: -np.exp(values), lambda values: np.log(-values), computes=True)


@dataclass(frozen=True)
class Architecture:
    """One of llama.cpp's architectures, whose layout numstab knows."""

    # Each with a pattern for the names, without "blk.N.", of the tensors that get it.
    changes: tuple[tuple[str, ChangeFor], ...] = ()
    # transformers' models whose settings numstab also knows in this architecture, so that it writes them unaided.
    model_types: tuple[str, ...] = ()


_INTERLEAVED = ((r"attn_q\..*", _interleaved_queries), (r"attn_k\..*", _interleaved_keys))
_GEMMA = ((r".*norm\.weight", _plus_one),)
_CONV1D = ((r"(attn_qkv|attn_output|ffn_up|ffn_down)\.weight", lambda sizes: TRANSPOSED),)
_QWEN35 = (
    (r"(?!ssm_).*norm\.weight", _plus_one),
    (r"ssm_a", _negative_exponential),
    (r"(attn_gate|ssm_alpha|ssm_beta)\.weight|ssm_a|ssm_dt\.bias", _tiled_values),
    (r"(attn_qkv|ssm_conv1d)\.weight", _tiled_after_keys),
    (r"ssm_out\.weight", lambda sizes: _tiled_values(sizes, axis=1)),
)

ARCHITECTURES = {
    "llama": Architecture(_INTERLEAVED, ("llama", "mistral")),
    "qwen2": Architecture(model_types=("qwen2",)),
    "qwen3": Architecture(model_types=("qwen3",)),
    "qwen3moe": Architecture(model_types=("qwen3_moe",)),
    "gemma3": Architecture(_GEMMA, ("gemma3_text",)),
    "gpt2": Architecture(_CONV1D, ("gpt2",)),
    **dict.fromkeys(("mistral3", "granite", "granitemoe", "olmo", "smollm3"), Architecture(_INTERLEAVED)),
    **dict.fromkeys(("minicpm", "internlm2", "baichuan", "deepseek"), Architecture(_INTERLEAVED)),
    **dict.fromkeys(("gemma", "gemma2"), Architecture(_GEMMA)),
    **dict.fromkeys(("qwen35", "qwen35moe"), Architecture(_QWEN35)),
}


def architecture_for(model_type: str) -> str | None:
    """The architecture in which numstab writes a kind of model unaided, if there is one."""
    return next((name for name, known in ARCHITECTURES.items() if model_type in known.model_types), None)


def sizes_in(settings: Mapping[str, str]) -> Sizes:
    """The sizes among a file's `layout_settings`."""
    prefix = f"{settings[ARCHITECTURE]}."
    return {key.removeprefix(prefix): int(value) for key, value in settings.items() if key.startswith(prefix)}


def changes_to(name: str, settings: Mapping[str, str]) -> list[Change]:
    """What the converter does to the tensor that it calls `name`, in order. Raises KeyError if a size is missing."""
    known = ARCHITECTURES.get(settings[ARCHITECTURE], Architecture())
    in_block = re.sub(r"^blk\.\d+\.", "", name)
    return [change(sizes_in(settings)) for pattern, change in known.changes if re.fullmatch(pattern, in_block)]
