"""The order in which a dump's tensors were made: its own, or else what their names and errors suggest."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.rules.dump_thresholds import FAULT_GAP_DB, LOWEST_DB
from numstab_core.tensors.naming import layer_order

_OUTPUT_STAGE = 3  # of `layer_order`, for a model's head
# The usual steps of a block, of its attention, and of its feed-forward part.
_BLOCK_STEPS = [
    re.compile(pattern)
    for pattern in (
        r"(?:ln|norm|layer_?norm)_?1|(?:input|attn|attention|pre)_(?:layer_?norm|norm|ln)|layernorm_before",
        r"(?:c_attn|qkv\w*|query_key_value|in_proj|w?[qkv](?:_proj|_lin)?|query|key|value)",
        r"[qk]_norm|self|self_att\w+|attn|attention|mha|mixer",
        r"(?:ln|norm|layer_?norm)_?2|(?:post_attention|ffn|mlp|sa)_(?:layer_?norm|norm|ln)|layernorm_after",
        r"c_fc|fc_?(?:1|in)|lin(?:ear)?_?1|gate(?:_up)?(?:_proj)?|wi\w*|w1|dense(?:_h_to_4h)?",
        r"act\w*|\w+_act_fn|gelu|relu|silu|up(?:_proj)?|w3",
        r"mlp|ffn|feed_forward|intermediate|c_proj|fc_?(?:2|out)|lin(?:ear)?_?2|down\w*|w[o2]|o|(?:o|out)_(?:proj|lin)",
        r"\w*dropout",
    )
]


def keeps_its_order(checkpoint: Checkpoint, names: Sequence[str]) -> bool:
    """Whether the order in which these tensors are stored can be trusted to be the order in which they were made.

    A folder lists its files by name, safetensors sorts each type's, and a zip may be a packed folder.
    """
    tensors = checkpoint.tensors | checkpoint.ties
    parts = {shard.part for shard in checkpoint.shards}
    by_format = defaultdict(list)
    for name in names:
        by_format[tensors[name].format].append(name)
    if len(parts) <= 1:
        return any(group != sorted(group) for group in by_format.values())
    is_sorted = names in (sorted(names), sorted(names, key=lambda name: f"{name}.npy"))
    is_from_archive = all(part.owner for part in parts)
    return is_from_archive and not is_sorted and _could_have_run(names)


def _segments(name: str) -> tuple[str, ...]:
    return tuple(re.split(r"[./]", name.lower()))


def _could_have_run(names: Sequence[str]) -> bool:
    """Whether a model could have run in this order: no module ends before its parts, and numbered ones go in turn."""
    ended: set[tuple[str, ...]] = set()
    latest_number: dict[tuple[str, ...], int] = {}
    for segments in map(_segments, names):
        for depth, segment in enumerate(segments):
            parent = segments[:depth]
            if parent in ended:
                return False
            if segment.isdecimal():
                number = int(segment[:18])
                if number < latest_number.get(parent, 0):
                    return False
                latest_number[parent] = number
        ended.add(segments)
    return True


def inferred_order(sqnrs: Mapping[str, float]) -> list[str]:
    """Guess the order in which tensors were made, from their names and their SQNRs.

    Parts come before their module. Among parts, sound ones come first, then the usual order, then the better.
    """
    numbered = {name: re.match(r"\d{1,9}(?=[-_ ]\D)", name) for name in sqnrs}  # as in 003_ln_1
    numbers = {name: int(match[0]) for name, match in numbered.items() if match}
    if len(set(numbers.values())) == len(sqnrs):
        return sorted(numbers, key=numbers.__getitem__)

    levels = {name: -math.inf if math.isnan(sqnr) else sqnr for name, sqnr in sqnrs.items()}
    least_sound = _least_sound(list(levels.values()))
    levels_within = defaultdict(list)
    for name, level in levels.items():
        for module in _enclosing_modules(name):
            levels_within[module].append(level)

    def sort_key(name: str) -> list[tuple[Any, ...]]:
        ranks = [
            _rank_among_siblings(module, levels_within[module], least_sound) for module in _enclosing_modules(name)
        ]
        return [*ranks, (math.inf,)]  # which puts a module after its parts

    return sorted(sqnrs, key=sort_key)


def _enclosing_modules(name: str) -> list[tuple[str, ...]]:
    """The path of each module on the way to this name, from the outermost to the name itself."""
    segments = _segments(name)
    return [segments[:depth] for depth in range(1, len(segments) + 1)]


def _rank_among_siblings(module: tuple[str, ...], sqnrs: list[float], least_sound: float) -> tuple[Any, ...]:
    """A sort key for a module, given the SQNRs of all tensors within it."""
    segment = module[-1]
    stage, pieces = layer_order(segment)[0]
    # 0 if all its tensors are sound, 1 if some are, and 2 if none is. Numbered layers go by their numbers alone.
    damage = 0 if segment.isdecimal() else (min(sqnrs) < least_sound) + (max(sqnrs) < least_sound)
    unknown_step = len(_BLOCK_STEPS)
    step = next((index for index, pattern in enumerate(_BLOCK_STEPS) if pattern.fullmatch(segment)), unknown_step)
    is_inner_output = stage == _OUTPUT_STAGE and segment == "output" and len(module) > 1
    if step != unknown_step or is_inner_output:
        stage = 0
    numbers = pieces[1::2]
    return damage, stage, step, numbers, -max(sqnrs), segment


def _least_sound(sqnrs: list[float]) -> float:
    """The SQNR above the widest gap between tensors that differ. Without such a gap, only exact ones are sound."""
    levels = sorted({max(sqnr, LOWEST_DB) for sqnr in sqnrs if sqnr < math.inf})
    gap, level = max(((high - low, high) for low, high in pairwise(levels)), default=(0.0, 0.0))
    return level if gap >= FAULT_GAP_DB else math.inf
