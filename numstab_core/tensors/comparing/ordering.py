"""The order in which a dump's tensors were made: its own, or else what their names and errors suggest."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.tensors.naming import layer_order

_LEAST_GAP_DB = 8.0  # between sound tensors and spoilt ones; sound neighbours lie closer
# The usual steps of a block, of its attention, and of its feed-forward part.
_STEPS = [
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
    """A folder lists its files by name, safetensors sorts each type's, and a zip may be a packed folder."""
    tensors, parts = checkpoint.tensors | checkpoint.ties, {shard.part for shard in checkpoint.shards}
    by_format = defaultdict(list)
    for name in names:
        by_format[tensors[name].format].append(name)
    if len(parts) <= 1:
        return not all(own == sorted(own) for own in by_format.values())
    is_sorted = names in (sorted(names), sorted(names, key=lambda name: f"{name}.npy"))
    return all(part.owner for part in parts) and not is_sorted and _could_have_run(names)


def _steps(name: str) -> tuple[str, ...]:
    return tuple(re.split(r"[./]", name.lower()))


def _could_have_run(names: Sequence[str]) -> bool:
    """No module ends before its parts, and numbered ones go in turn."""
    ended, latest = set[tuple[str, ...]](), dict[tuple[str, ...], int]()
    for steps in map(_steps, names):
        for depth, step in enumerate(steps):
            if steps[:depth] in ended or (step.isdecimal() and int(step[:18]) < latest.get(steps[:depth], 0)):
                return False
            if step.isdecimal():
                latest[steps[:depth]] = int(step[:18])
        ended.add(steps)
    return True


def inferred_order(sqnrs: Mapping[str, float]) -> list[str]:
    """Parts come before their module. Among parts, sound ones come first, then the usual order, then the better."""
    numbers = {name: int(found[0]) for name in sqnrs if (found := re.match(r"\d{1,9}(?=[-_ ]\D)", name))}
    if len(set(numbers.values())) == len(sqnrs):  # as in 003_ln_1
        return sorted(numbers, key=numbers.__getitem__)
    within = defaultdict(list)
    for name, sqnr in sqnrs.items():
        for depth in range(1, len(steps := _steps(name)) + 1):
            within[steps[:depth]].append(-math.inf if math.isnan(sqnr) else sqnr)
    sound = _least_sound([own for steps, values in within.items() if len(steps) == 1 for own in values])

    def rank(steps: tuple[str, ...]) -> tuple[Any, ...]:
        own, (stage, pieces) = within[steps], layer_order(steps[-1])[0]
        spoilt = 0 if steps[-1].isdecimal() else (min(own) < sound) + (max(own) < sound)
        usual = next((index for index, pattern in enumerate(_STEPS) if pattern.fullmatch(steps[-1])), None)
        stage = 0 if usual is not None or (stage == 3 and steps[-1] == "output" and len(steps) > 1) else stage
        return spoilt, stage, len(_STEPS) if usual is None else usual, pieces[1::2], -max(own), steps[-1]

    last: tuple[Any, ...] = (math.inf,)
    return sorted(sqnrs, key=lambda name: [*(rank(s[: i + 1]) for s in [_steps(name)] for i in range(len(s))), last])


def _least_sound(sqnrs: list[float]) -> float:
    """The SQNR above the widest gap between tensors that differ. Without such a gap, only exact ones are sound."""
    levels = sorted({max(sqnr, -50.0) for sqnr in sqnrs if sqnr < math.inf})
    gap, level = max(((high - low, high) for low, high in pairwise(levels)), default=(0.0, 0.0))
    return level if gap >= _LEAST_GAP_DB else math.inf
