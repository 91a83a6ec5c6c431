"""Looks inside fused attention, which runs whole, for the scores that explain why it magnifies an error."""

import math

import torch

from numstab_core.backends.torch.interception.intercept import Call

_MOST_SCORES = 1 << 22  # at a time


def peak_score(call: Call) -> float:
    """The largest of an attention's scaled products of queries and keys, in size. Masked ones count too."""
    arguments = dict(zip(("query", "key"), call.args, strict=False)) | call.kwargs
    query, key = arguments["query"].float(), arguments["key"].float()
    if arguments.get("enable_gqa"):
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scores_in_a_row = max(query.shape[:-2].numel() * key.shape[-2], 1)
    rows = max(_MOST_SCORES // scores_in_a_row, 1)
    peak = torch.stack([(part @ key.mT).abs_().max() for part in query.split(rows, -2)]).max()
    scale = arguments.get("scale") or 1 / math.sqrt(query.shape[-1])
    return float(peak.nan_to_num(0, 0)) * scale
