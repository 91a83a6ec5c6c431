"""Version 2 of the stored form of an answer. It imports nothing of numstab, so no rename can reach a stored file.

Every tag and field name here is on users' disks. A new field needs a default. Any other change needs a new `VERSION`
and a migration, like the one in `version1.py`. A class's own name is never stored.
"""

from datetime import datetime
from typing import Any

import msgspec

VERSION = 2

# A value that numstab's other files hold too, under the same keys: a finding, an output's score, or the settings of
# the stability suite or the gradient check.
PublicJson = dict[str, Any]
ArrowTable = bytes  # in Arrow's IPC stream format


class KeptRecord(msgspec.Struct, frozen=True, tag_field="kind"):
    """A record that is one of several kinds, and says which under the key `kind`."""


# What was asked


class KeptUpload(msgspec.Struct, frozen=True):
    folder: str
    names: tuple[str, ...]
    label: str
    is_folder: bool


class KeptSource(msgspec.Struct, frozen=True):
    location: str
    upload: KeptUpload | None
    npy_format: str
    as_steps: bool


class KeptInputs(msgspec.Struct, frozen=True):
    text: str
    target: str
    with_built_in: bool
    data: KeptUpload | None = None
    output_kind: str | None = None
    axes: tuple[tuple[str, int], ...] = ()


class KeptRandomTensor(KeptRecord, frozen=True, tag="random"):
    shape: str
    distribution: str
    scale: float
    seed: int


class KeptTypedTensor(KeptRecord, frozen=True, tag="typed"):
    text: str


class KeptUploadedTensor(KeptRecord, frozen=True, tag="uploaded"):
    upload: KeptUpload | None
    name: str


class KeptCheckpointTensor(KeptRecord, frozen=True, tag="checkpoint"):
    subject: KeptSource | None
    variant: str
    name: str


KeptGradient = KeptTypedTensor | KeptUploadedTensor
KeptTensor = KeptRandomTensor | KeptCheckpointTensor | KeptGradient


class KeptOpen(KeptRecord, frozen=True, tag="open"):
    subject: KeptSource
    inputs: KeptInputs


class KeptCompare(KeptRecord, frozen=True, tag="compare"):
    subject: KeptSource
    candidate: KeptSource
    computed_in: str | None
    treat_as: str | None
    renames: str


class KeptDiff(KeptRecord, frozen=True, tag="diff"):
    subject: KeptSource
    candidate: KeptSource | None
    inputs: KeptInputs
    format: str | None
    renames: str
    itself: str | None
    others: tuple[KeptSource, ...] = ()
    runtime: str | None = None


class KeptTrace(KeptRecord, frozen=True, tag="trace"):
    subject: KeptSource
    inputs: KeptInputs
    backward: bool
    device: str


class KeptPlan(KeptRecord, frozen=True, tag="plan"):
    subject: KeptSource
    inputs: KeptInputs
    format: str
    max_kl: float
    min_sqnr_db: float | None


class KeptOpenPlan(KeptRecord, frozen=True, tag="open_plan"):
    subject: KeptSource


class KeptStability(KeptRecord, frozen=True, tag="stability"):
    subject: KeptSource
    inputs: KeptInputs
    settings: PublicJson


class KeptGradcheck(KeptRecord, frozen=True, tag="gradcheck"):
    expression: str
    inputs: dict[str, KeptTensor]
    gradients: dict[str, KeptGradient]
    upstream: KeptUpload | None
    settings: PublicJson


KeptRequest = KeptOpen | KeptCompare | KeptDiff | KeptTrace | KeptPlan | KeptOpenPlan | KeptStability | KeptGradcheck


class KeptCard(msgspec.Struct, frozen=True):
    """The content of card.json."""

    version: int
    token: str
    request: KeptRequest
    subject: str
    sentence: str
    saved_at: datetime
    bytes: int
    runs: tuple[str, ...]  # the names of the runs in 0.numstab, 1.numstab and so on


# What was found


class KeptFiles(msgspec.Struct, frozen=True):
    stamps: tuple[tuple[str, tuple[int, ...]], ...]
    scanned: tuple[str, ...]
    opened_as: str
    joinable: bool
    recording: str


class KeptStabilityTest(msgspec.Struct, frozen=True):
    passed: bool
    score: float
    message: str
    metrics: dict[str, float]


class KeptStabilityReport(msgspec.Struct, frozen=True):
    source: str
    tests: dict[str, KeptStabilityTest]
    findings: tuple[PublicJson, ...]
    grid: ArrowTable
    layers: ArrowTable
    settings: PublicJson


class KeptInputReport(msgspec.Struct, frozen=True):
    verdict: str
    shape: tuple[int, ...]
    elements: ArrowTable
    notes: tuple[str, ...]
    bug: str | None
    step_errors: dict[float, float]
    correct_bits: dict[str, float]


class KeptGradientReport(msgspec.Struct, frozen=True):
    inputs: dict[str, KeptInputReport]
    notes: tuple[str, ...]
    settings: PublicJson
    culprit: str = ""


class KeptFormatResult(msgspec.Struct, frozen=True):
    score: PublicJson
    findings: tuple[PublicJson, ...]
    left_wide: tuple[str, ...] = ()


class KeptSensitivity(msgspec.Struct, frozen=True):
    harms: dict[str, dict[str, float]]
    logits: bool
    evidence: str
    format_results: dict[str, KeptFormatResult]
    made_up: bool = False


class KeptMeasuredMix(msgspec.Struct, frozen=True):
    mix: dict[str, str]
    sqnr_db: float
    kl: float | None
    top1: float | None
    status: str
    shortfall: str = ""


class KeptConversion(msgspec.Struct, frozen=True):
    variant: str
    mix: dict[str, str]
    file: KeptUpload
    notes: tuple[str, ...]


class KeptQuantiseSettings(msgspec.Struct, frozen=True):
    formats: tuple[str, ...]
    activations: str | None
    rounding: str
    keep: tuple[str, ...]
    file_kind: str | None = None  # without it, the formats tell a GGUF file from a folder


class KeptLayerGroup(msgspec.Struct, frozen=True):
    weights: int
    sizes: dict[str, int]
    harms: dict[str, float]
    written_as: dict[str, str] = {}
    times: dict[str, float] = {}


class KeptLayerScores(msgspec.Struct, frozen=True):
    settings: KeptQuantiseSettings
    groups: dict[str, KeptLayerGroup]
    other_bytes: int
    stored_bytes: int
    dtype: str
    stored_dtype: str
    floor: float
    logits: bool
    notes: tuple[str, ...]
    all_weights: int = 0
    named_sizes: dict[str, int] = {}
    named_times: dict[str, float] = {}


class KeptBudget(msgspec.Struct, frozen=True):
    bits: float | None
    size: int | None
    max_kl: float | None
    like: str | None = None
    min_sqnr_db: float | None = None
    max_time: float | None = None


class KeptCheck(msgspec.Struct, frozen=True):
    name: str
    status: str
    text: str


class KeptQuantisedModel(msgspec.Struct, frozen=True):
    settings: KeptQuantiseSettings
    budget: KeptBudget
    file: KeptUpload | None
    destination: str
    bytes: int
    bits: float
    formats: dict[str, str]
    sqnr_db: float  # this and the next two are on held-out inputs
    kl: float | None
    top1: float | None
    met: bool
    verdict: str
    estimate: float
    notes: tuple[str, ...]
    shortfall: str = ""
    checks: tuple[KeptCheck, ...] = ()
    stored_bytes: int = 0
    overall_bits: float = 0.0
    quantised_share: float = 0.0
    runtime: str = "transformers"
    made_up: bool = False
    time: float | None = None
    fp32_nodes: tuple[str, ...] = ()


class KeptOnnxFix(msgspec.Struct, frozen=True):
    fix_index: int
    file: KeptUpload
    verdict: str
    notes: tuple[str, ...]


class KeptAnswer(msgspec.Struct, frozen=True):
    """The content of answer.msgpack: all of an answer but its card, its runs and its plan."""

    model: KeptSource | None
    files: KeptFiles
    is_graph: bool = False
    draws: bool = False
    parameter_count: int = 0
    stability: KeptStabilityReport | None = None
    gradients: KeptGradientReport | None = None
    sensitivity: KeptSensitivity | None = None
    run_error: str = ""
    measured_mixes: tuple[KeptMeasuredMix, ...] = ()
    converted: KeptConversion | None = None
    layer_scores: tuple[KeptLayerScores, ...] = ()
    quantised_models: tuple[KeptQuantisedModel, ...] = ()
    quantise_error: str = ""
    written_fix: KeptOnnxFix | None = None
