"""Draws a case of the audit from a seed. Its choices are independent, as far as they can be combined."""

import random
from dataclasses import dataclass, replace

BODIES = ("dense", "convolutional", "attention", "recurrent")
OUTPUTS = ("scalars", "table", "logits", "multi-label", "picture", "nested", "indices")
FAULTS = ("overflow", "hidden overflow", "underflow", "absorption", "collision", "buffer")
PLACES = ("everywhere", "one example", "one row", "last positions", "one column", "one output", "branch")
WAYS_IN = ("module", "script", "folder", "exported", "onnx", "cast")
COMMANDS = ("trace", "diff", "plan")

FAULTS_OF_PRECISION = ("absorption", "collision")  # the others are faults of range, which bf16 does not have


@dataclass(frozen=True)
class Case:
    seed: int
    body: str
    output: str
    fault: str
    place: str
    way_in: str
    command: str
    format: str
    batches: int
    examples: int  # in each batch
    positions: int
    columns: int
    is_twin: bool = False  # the same model, with the fault too mild to do harm

    @property
    def twin(self):
        return replace(self, is_twin=True)


def case_of(seed):
    draw = random.Random(seed)
    fault = draw.choice(FAULTS)
    batches, examples = draw.choice([(1, 48), (4, 8), (24, 1)])
    return Case(
        seed=seed,
        body=draw.choice(BODIES),
        output=draw.choice(OUTPUTS),
        fault=fault,
        place=draw.choice(PLACES),
        way_in=draw.choice(WAYS_IN),
        command=draw.choices(COMMANDS, weights=(3, 2, 1))[0],
        format=draw.choice(("fp16", "bf16")) if fault in FAULTS_OF_PRECISION else "fp16",
        batches=batches,
        examples=examples,
        positions=draw.choice((12, 40)),
        columns=draw.choice((6, 24, 96)),
    )
