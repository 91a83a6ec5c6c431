"""What a tensor's name and shape say about it: its module, op type, role and place in the model.

Covers the conventions of Hugging Face, timm, Megatron and plain torch.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from numstab_core.base.collector import collector_paused
from numstab_core.files.tensor import Tensor
from numstab_core.numerics.masks import MASK_WORD
from numstab_core.results.vocabulary import OpType, Role


def _words(*patterns: str) -> re.Pattern[str]:
    """Matches any of the patterns as a whole word, between dots, underscores, digits or the ends."""
    return re.compile(rf"(?<![a-z])(?:{'|'.join(patterns)})(?![a-z])")


_MOMENTS = r"(?:max_)?exp_avg(?:_sq)?(?:_row|_col)?|momentum_buffer|square_avg|exp_inf|acc_delta|grad_avg|fp32_param"
_OPTIMIZER = re.compile(rf"(?:^|[./])(?:optim(?:izer)?s?(?:_\w+)?|opt(?:_state)?|state\.\d+|{_MOMENTS})(?:[./]|$)")
_GRADIENT = _words("grads?", "gradients?")
_BUFFER = _words(
    "running_(?:mean|var)", "moving_(?:mean|variance)", "inv_freq", "freqs(?:_cis)?", "(?:cos|sin)_cached",
    MASK_WORD, "masked_bias", "alibi",
)  # fmt: skip
_ACTIVATION_ROLE = _words(
    "activations?", "acts", "hidden(?:_states?)?", "logits", "scores", "out(?:puts?)?$", "inputs?$"
)
_PARAMETER = re.compile(r"(?:weight|bias|kernel|gamma|beta|scale|running_mean|running_var)(?:_\w+)?")
_STATE_SUFFIX = re.compile(rf"[._](?:{_MOMENTS}|(?:main_)?grad|step)$")

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_NUMBER = re.compile(r"\.\d+(?=\.)")

_NORM = re.compile(r"norm(?!al)|normalization|(?<![a-z])(?:ln|bn|gn|lnf)(?![a-z])")
_EMBEDDING = re.compile(r"embed(?!_out)|(?<![a-z])(?:emb|wte|wpe|shared$|(?:cls|mask|reg|dist)_token)(?![a-z])")
_ATTENTION = re.compile(r"attn|attention|(?<![a-z])(?:mha|qkv|[qkvo]_proj|in_proj_(?:weight|bias))(?![a-z])")
_LINEAR = _words("mlp", "ffn", "fc", "dense", "linear", "proj", "experts", "head", "classifier", "logits")
_BY_LAST_WORD = {
    OpType.ACTIVATION: _words("act", "activation", "p?relu", "gelu", "silu", "swish", "tanh", "sigmoid", "softmax"),
    OpType.LOSS: _words("loss", "criterion"),
    OpType.REDUCTION: _words("(?:avg|max)?pool(?:ing)?"),
    OpType.ELEMENTWISE: _words("layer_?scale", "ls", "lambda", "gamma", "logit_scale"),
}

# Where a part of a name comes among its siblings. Files list tensors alphabetically, which hides the order.
_STAGES = (
    (-3, re.compile(r"(?!embed_out).*emb.*|wte|wpe|shared|stem|conv_in|(?:cls|mask)_token")),
    (-2, re.compile(r"conv\d?|encoder|down_blocks")),
    (-1, re.compile(r"bn\d?|mid_block")),
    (1, re.compile(r"decoder|up_blocks")),
    (2, re.compile(r"ln_f|norm_f|norm|layer_?norm|final_\w*norm|pooler")),
    (3, re.compile(r"\w*head|classifier|fc|cls|score|output(?:_layer)?|embed_out|conv_out|vocab_\w+")),
)


@dataclass(frozen=True)
class TensorLabel:
    """What a tensor is in its model: the module that holds it, the kind of op that uses it, and its role."""

    module: str
    op_type: OpType
    role: Role


class _NamePattern(NamedTuple):
    """What is known of all tensors whose names differ only in their numbers."""

    name: str  # in lower case, as is the module
    module: str
    leaf_length: int  # how many characters of the name follow the module's
    rank: int
    has_several_values: bool
    role: Role


@lru_cache(maxsize=4096)
def _name_pattern(name: str, rank: int, has_several: bool, given_role: str) -> _NamePattern:
    module = _module(name)
    return _NamePattern(
        name=name.lower(),
        module=module.lower(),
        leaf_length=len(name) - len(module),
        rank=rank,
        has_several_values=has_several,
        role=Role(given_role) if given_role else _role(name.lower(), rank),
    )


@collector_paused()
def label_all(tensors: Collection[Tensor]) -> dict[str, TensorLabel]:
    """Each tensor's label, in layer order. A bias takes its op type from the weight beside it."""
    # Names that differ only in their numbers, as those of layers and experts do, are read once.
    patterns = [
        _name_pattern(_NUMBER.sub(".0", tensor.name), len(tensor.shape), tensor.size > 1, tensor.role)
        for tensor in tensors
    ]
    modules = [
        tensor.name[: len(tensor.name) - pattern.leaf_length] for tensor, pattern in zip(tensors, patterns, strict=True)
    ]
    highest_ranks: dict[str, int] = {}
    for module, pattern in zip(modules, patterns, strict=True):
        if pattern.rank >= highest_ranks.get(module, 0):
            highest_ranks[module] = pattern.rank
    labels = {
        tensor.name: TensorLabel(module, _op_type(pattern, highest_ranks[module]), pattern.role)
        for tensor, module, pattern in zip(tensors, modules, patterns, strict=True)
    }
    # Weights and buffers belong to one model; gradients and optimizer state follow it.
    section_of = {role: max(role.rank, 1) for role in Role}
    order = sorted(labels, key=lambda name: (section_of[labels[name].role], *layer_order(name)))
    return {name: labels[name] for name in order}


def layer_order(name: str) -> list[tuple[int, list[str | int]]]:
    """A sort key that puts embeddings first, heads last, and layer 2 before layer 10."""
    return list(map(_segment_order, name.lower().replace("/", ".").split(".")))


@lru_cache(maxsize=4096)
def _segment_order(segment: str) -> tuple[int, list[str | int]]:
    stage = next((stage for stage, pattern in _STAGES if pattern.fullmatch(segment)), 0)
    return stage, [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d{1,18})", segment))]


def _module(name: str) -> str:
    """The name without its last part, if that only says which of a module's tensors this is."""
    name = _STATE_SUFFIX.sub("", name)
    module, _, leaf = name.rpartition(".")
    return module if _PARAMETER.fullmatch(leaf.lower()) or leaf.startswith("in_proj_") else name


def is_moment(name: str) -> bool:
    """Whether it is state that an optimizer keeps for each element of a parameter."""
    return re.search(rf"(?:^|[./])(?:{_MOMENTS})(?:[./]|$)", name.lower()) is not None


def is_parameter(name: str) -> bool:
    """Whether a name ends as that of a model's parameter does, in torch, Keras or Flax."""
    return (
        re.search(rf"(?:^|[./_])(?:{_PARAMETER.pattern}|embedding|[wb]\d*|w[qkvo])(?::0)?$", name.lower()) is not None
    )


def role_of(tensor: Tensor) -> Role:
    """The role that the tensor's file gives it, or else the one that its name suggests."""
    return Role(tensor.role) if tensor.role else _role(tensor.name.lower(), len(tensor.shape))


def _role(name: str, rank: int) -> Role:
    is_parameter = _PARAMETER.fullmatch(name.rpartition(".")[2]) is not None
    if _OPTIMIZER.search(name):
        return Role.OPTIMIZER
    if _GRADIENT.search(name):
        return Role.GRADIENT
    is_causal_mask = name.endswith("bias") and rank == 4 and _ATTENTION.search(name)  # as in GPT-2
    if is_causal_mask or (_BUFFER.search(name) and not name.endswith((".weight", ".bias"))):
        return Role.BUFFER
    return Role.ACTIVATION if not is_parameter and _ACTIVATION_ROLE.search(name) else Role.WEIGHT


@lru_cache(maxsize=4096)
def _op_type(pattern: _NamePattern, rank: int) -> OpType:
    """Guess the kind of op that a tensor belongs to. `rank` is the highest among its module's tensors."""
    name, role = pattern.name, pattern.role
    # The module's own name decides before its parents' do: attention.output.LayerNorm is a norm.
    innermost = next((part for part in reversed(re.split(r"[./]", pattern.module)) if not part.isdigit()), "")
    shape_tells = role is not Role.ACTIVATION  # an activation's rank says nothing of the op that made it
    if (_NORM.search(innermost) and (rank <= 1 or not shape_tells)) or "running_" in name:
        return OpType.NORM
    if _EMBEDDING.search(innermost) and not (rank > 3 and shape_tells):
        return OpType.EMBEDDING
    if _ATTENTION.search(name):
        return OpType.ATTENTION
    if "conv" in innermost or (shape_tells and rank >= 3 and role is not Role.BUFFER and "expert" not in name):
        return OpType.CONV
    if rank > 1 and shape_tells:
        return OpType.OTHER if role is Role.BUFFER else OpType.MATMUL
    for op_type, words in _BY_LAST_WORD.items():
        if words.search(innermost):
            return op_type
    if _LINEAR.search(innermost) or (not shape_tells and _LINEAR.search(name)):
        return OpType.MATMUL
    # In a Sequential, a layer that has only vectors is a norm.
    if shape_tells and re.search(r"\d\.(weight|bias)$", name) and pattern.has_several_values:
        return OpType.NORM
    return OpType.OTHER


def without_wrappers(name: str) -> str:
    """The name without the parts that DDP, FSDP, `torch.compile` and activation checkpointing add."""
    return _WRAPPERS.sub("", name)
