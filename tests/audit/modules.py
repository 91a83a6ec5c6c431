"""Builds a case's torch module and its batches. Nothing here imports numstab.

A fault is a few ops that change nothing in exact arithmetic. The last feature of the input says at which examples and
positions it bites, and a buffer says in which columns.
"""

import random

import torch
from torch import nn

FEATURES = 8
WIDTH = 32


class Convolutional(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2).relu()


class Attention(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 3 * WIDTH)

    def forward(self, x):
        queries, keys, values = super().forward(x).chunk(3, -1)
        return (queries @ keys.transpose(1, 2) / WIDTH**0.5).softmax(-1) @ values


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.gru(x, x.new_zeros(1, len(x), WIDTH))[0]


BODIES = {
    "dense": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()),
    "convolutional": Convolutional,
    "attention": Attention,
    "recurrent": Recurrent,
}

# For each fault, the range of the size that it works with, and the size in a twin.
SIZES = {
    "overflow": ((500, 5000), 4),
    "hidden overflow": ((300, 3000), 4),
    "underflow": ((5000, 30_000), 2),
    "absorption": ((4000, 30_000), 0.5),
    "collision": ((9000, 30_000), 64),
    "buffer": ((300, 3000), 4),
}


class Fault(nn.Module):
    def __init__(self, case):
        super().__init__()
        (least, most), mild = SIZES[case.fault]
        self.kind = case.fault
        self.size = float(mild if case.is_twin else round(random.Random(case.seed).uniform(least, most)))
        self.register_buffer("variance", torch.tensor([self.size**2 if self.kind == "buffer" else 1.0]))

    def forward(self, y, bites):
        gain = 1 + bites * (self.size - 1)
        if self.kind == "overflow":
            return y * gain * gain / gain / gain
        if self.kind == "hidden overflow":
            large = y * gain
            return large / (large * large + gain * gain).sqrt() * (y * y + 1).sqrt()
        if self.kind == "underflow":
            return y / gain / gain * gain * gain
        if self.kind == "absorption":
            return (y + bites * self.size) - bites * self.size
        if self.kind == "collision":
            positions = torch.arange(y.shape[1])[:, None] + (bites > 0) * int(self.size)
            return y + positions.type_as(y).sin()
        return y * (1 - bites) + bites * y / self.variance.sqrt() * self.size


class Model(nn.Module):
    """A body, a head, the fault, and then one of the kinds of output. `extra` is the input of the branch, if any."""

    def __init__(self, case):
        super().__init__()
        self.output = case.output
        self.embed = nn.Linear(FEATURES, WIDTH)
        self.body = BODIES[case.body]()
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, case.columns)
        self.head.weight.data *= 2
        self.fault = Fault(case)
        self.branch = None
        if case.place == "branch":
            self.branch = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, case.columns))
        self.register_buffer("columns", _bitten_columns(case))
        self.register_buffer("units", 10 ** torch.randint(-2, 2, (case.columns,)).float())  # of a table's columns

    def forward(self, x, extra=None):
        hidden = self.embed(x[..., :-1])
        y = self.head(self.norm(hidden + self.body(hidden)))
        bites = x[..., -1:] * self.columns
        if self.branch is None:
            y = self.fault(y, bites)
        elif extra is not None:
            y = y + self.fault(self.branch(extra), bites)
        return self.shaped(y)

    def shaped(self, y):
        half = y.shape[-1] // 2
        if self.output == "scalars":
            return y[:, -1, -1]
        if self.output == "table":
            return y[:, -1] * self.units
        if self.output == "logits":
            return {"logits": y * 2}
        if self.output == "multi-label":
            return {"logits": y[:, -1]}
        if self.output == "picture":
            return y.unflatten(-1, (3, -1)).transpose(1, 2)
        if self.output == "nested":
            return {"large": y[..., :half] * 100, "rest": {"parts": [y[:, 0, :half] * 100, y[..., half:] / 100]}}
        return y, y.argmax(-1)


def _bitten_columns(case):
    count = {"one column": 1, "one output": case.columns // 2}.get(case.place, case.columns)
    return (torch.arange(case.columns) >= case.columns - count).float()


def model_of(case):
    torch.manual_seed(case.seed)
    return Model(case).eval()


def bitten_positions(case):
    """Whether the fault bites, for each example of all the batches and each of its positions."""
    examples = case.batches * case.examples
    example = random.Random(case.seed).randrange(examples)
    bites = torch.zeros(examples, case.positions)
    if case.place == "one example":
        bites[example] = 1
    elif case.place == "one row":
        bites[example, -1] = 1
    elif case.place == "last positions":
        bites[:, -2:] = 1
    else:
        bites[:] = 1
    return bites


def batches_of(case, bites=None):
    """Tuples of arguments. Other `bites` than the case's own give other data."""
    generator = torch.Generator().manual_seed(case.seed + (0 if bites is None else 1))
    bites = bitten_positions(case) if bites is None else bites
    x, extra = torch.randn(2, *bites.shape, FEATURES, generator=generator)
    arguments = [torch.cat([x, bites[..., None]], -1), *([extra] if case.place == "branch" else [])]
    return list(zip(*(argument.split(case.examples) for argument in arguments), strict=True))
