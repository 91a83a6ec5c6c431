"""Tells a trainer's counters and scores from a model's values. They are neither judged nor cast."""

import re
from dataclasses import replace

from numstab_core.files.sources.checkpoint import Checkpoint, Source
from numstab_core.files.tensor import Tensor, VerbatimTensor
from numstab_core.results.skipped import Skipped
from numstab_core.results.vocabulary import Role
from numstab_core.tensors.naming import is_moment, role_of

_REASON = "bookkeeping, such as a step or a score, which stays as it is"

# A scalar of one of these names is a counter wherever it lies.
_COUNTER = re.compile(
    r"(?:global_|current_|last_|train_|num_|n_|_)?(?:steps?|epochs?|iters?|iterations?|updates)(?:_count)?"
    r"|n_averaged|num_batches_tracked|\w+_seen"
)
# Outside the model in a training checkpoint, so is a scalar or a curve with one of these words in its name.
_RECORD = re.compile(
    r"(?<![a-z])(?:best|loss(?:es)?|acc|accuracy|metrics?|history|score|lrs?|learning_rate|perplexity|ppl)(?![a-z])"
)
# Where the model lies under a key such as these, no scalar outside it is the model's.
_STATE = re.compile(r"(?:^|[./_])(?:state_dict|model_state)[./]")
_MODEL_KEYS = {"model", "net", "network", "ema", "model_ema", "ema_model"}


def without_bookkeeping(source: Source) -> Source:
    """The source with its counters and scores moved from the tensors that are measured to those that are copied."""
    return replace(source, checkpoints=tuple(map(_set_aside, source.checkpoints)))


def _set_aside(checkpoint: Checkpoint) -> Checkpoint:
    names = _bookkeeping_names(checkpoint.tensors | checkpoint.ties)
    if not names or names >= checkpoint.tensors.keys():
        return checkpoint
    copied = {
        name: VerbatimTensor(name, _REASON, tensor.shape, tensor.format.dtype, tensor.read)
        for name, tensor in (checkpoint.tensors | checkpoint.ties).items()
        if name in names
    }
    return replace(
        checkpoint,
        tensors={name: tensor for name, tensor in checkpoint.tensors.items() if name not in names},
        ties={name: tensor for name, tensor in checkpoint.ties.items() if name not in names},
        skipped=(
            *(entry for entry in checkpoint.skipped if entry.name not in names),
            *(Skipped(name, _REASON) for name in copied),
        ),
        verbatim=checkpoint.verbatim | copied,
    )


def _bookkeeping_names(tensors: dict[str, Tensor]) -> set[str]:
    """The names of the tensors that are a trainer's counters or scores."""
    suspects = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.size == 1 or (len(tensor.shape) == 1 and _RECORD.search(name.lower()))
    }
    if not suspects:
        return set()
    roles = {name: role_of(tensor) for name, tensor in tensors.items()}
    # In a dump of activations there is no model, and a loss is a result.
    model_keys = {
        _top_key(name) for name, role in roles.items() if role is Role.WEIGHT and _is_parameter(name, tensors[name])
    }
    parameters = {tensor.identity for name, tensor in tensors.items() if _top_key(name) in model_keys}
    is_training_state = Role.OPTIMIZER in roles.values() or any(map(_STATE.search, tensors))

    def is_bookkeeping(name: str, tensor: Tensor) -> bool:
        if tensor.role == Role.BUFFER:  # the file itself says that the model computes with it
            return False
        if tensor.size == 1 and _COUNTER.fullmatch(re.split(r"[./]", name.lower())[-1]):
            return True
        if roles[name] is Role.OPTIMIZER:
            return tensor.size == 1 and not is_moment(name)
        if not model_keys or _top_key(name) in model_keys or tensor.identity in parameters:
            return False
        if roles[name] is Role.GRADIENT or "weight" in name.lower():
            return False
        if is_training_state:
            return bool(_RECORD.search(name.lower())) or roles[name] is Role.WEIGHT
        # Else it may be a bare state dict or a dump, in which a loss or a score is a value like any other.
        return bool(_RECORD.search(name.lower())) and (
            model_keys <= _MODEL_KEYS or (tensor.size == 1 and "best" in name)
        )

    return {name for name, tensor in suspects.items() if is_bookkeeping(name, tensor)}


def _is_parameter(name: str, tensor: Tensor) -> bool:
    return (len(tensor.shape) > 1 and tensor.size > 1) or name.endswith(("weight", "bias"))


def _top_key(name: str) -> str:
    """The first key, after the file's name if several were joined."""
    return name.partition(".")[0]
