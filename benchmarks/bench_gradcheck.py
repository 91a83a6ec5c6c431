"""The gradient check against torch.autograd.gradcheck: its speed, the bugs it catches and its false alarms."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from support.timing import best_of, print_table

import numstab_core as ns

sys.path.append(str(Path(__file__).parents[1]))
from tests.analyses.gradcheck.cases import BUGS, RIGHT, normal


def torch_objects(function, x, fast: bool) -> bool:
    try:
        return not torch.autograd.gradcheck(function, x.clone().requires_grad_(), fast_mode=fast, raise_exception=False)
    except RuntimeError:
        return True


CHECKS = {
    "numstab": lambda function, x: ns.check_gradients(function, {"x": x}).verdict == "fail",
    "torch": partial(torch_objects, fast=False),
    "torch, fast mode": partial(torch_objects, fast=True),
}
TIMED = {
    "tanh": torch.tanh,
    "softmax": partial(F.softmax, dim=-1),
    "layer_norm": partial(F.layer_norm, normalized_shape=(64,)),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    rows = []
    for name, function in TIMED.items():
        times = best_of(2, **{key: partial(CHECKS[key], function, normal(64, 64)) for key in ("torch", "numstab")})
        rows.append((name, *(f"{t:.2f} s" for t in times.values()), f"{times['torch'] / times['numstab']:.1f}x"))
    print_table("Gradient check at 4,096 inputs (target: 5x)", ("function", "torch", "numstab", "ratio"), rows)
    rows = []
    for name, objects in CHECKS.items():
        missed, alarms = (
            [key for key in BUGS if not objects(*BUGS[key])],
            [key for key in RIGHT if objects(*RIGHT[key])],
        )
        rows.append(
            (
                name,
                f"{len(BUGS) - len(missed)} of {len(BUGS)}",
                f"{len(alarms)} of {len(RIGHT)}",
                ", ".join(missed),
                ", ".join(alarms),
            )
        )
    print_table("Planted bugs and false alarms", ("check", "bugs caught", "false alarms", "missed", "alarms on"), rows)
