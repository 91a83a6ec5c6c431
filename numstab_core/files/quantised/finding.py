"""Finds the quantised weights among a checkpoint's entries by their names and types, whatever their layout."""

import re
from collections.abc import Iterator

from numstab_core.files.quantised.stored_weight import FP8, StoredWeight, type_name
from numstab_core.files.quantised.unexplained import Unexplained, leaf_of, module_of
from numstab_core.files.tensor import Tensor, VerbatimTensor
from numstab_core.results.skipped import Skipped

Entries = dict[str, Tensor | Skipped]

_CONTAINERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")
# A module has one weight under any of these names, so the scales beside it are its own.
_MODULE_WEIGHT = re.compile(r"weight|kernel|q_?weight|weight_packed|_weight_qdata|W_q|B|codes|trellis|blocks")
_ONLY_CODES = ("qweight", "weight_packed")
_NO_WEIGHT = "mask|idx|ind(?:ex|ices)|ids|count"
_BIAS = re.compile(r"(?<![a-z])bias(?![a-z])|^b\d*$")
_WEIGHT_LIKE = re.compile(
    rf"(?!.*(?:{_NO_WEIGHT}))(?:.*(?:weight|kernel|proj|embedding|packed|qdata).*|_data|w\d*)", re.I
)
_SCALE = re.compile(r"(?<![a-z])(?:q?scales?|absmax|amax|scb|codebooks?)(?![a-z])", re.IGNORECASE)
_OTHER_PART = re.compile(
    r"(?<![a-z])(?:q?zeros?|zp|g_idx|shape|format|quant_(?:map|state)|comfy_quant|biases|shift|offsets?"
    r"|q_(?:groups|perm|invperm)|s[uv]h|svdquant)(?![a-z])"
)
_FOR_ACTIVATIONS = re.compile(
    r"(?:\w+_)?(?:(?:input|output|activation|kv|[qkv]|prob)_(?:global_)?(?:scale(?:_ub|_inv)?|zero_point)"
    r"|scale_input|qscale_act)"
)
_FOR_A_WEIGHT = re.compile(r"\w*weight_(?:global_)?(?:scale(?:_inv|_2)?|zero_point)|qzeros|q?scale_weight|SCB")


def stored_weights(entries: Entries, has_config: bool) -> Iterator[StoredWeight]:
    """Yield each tensor of codes, with the entries that say what they stand for, or that might.

    `has_config` tells whether the checkpoint's settings say that it is quantised.
    """
    weights = {
        name: _weight_from_codes(name, entry) for name, entry in entries.items() if _may_be_codes(name, entry, entries)
    }
    stems = {weight.name: weight for weight in weights.values()}
    modules = {module_of(name): weight for name, weight in weights.items() if _MODULE_WEIGHT.fullmatch(leaf_of(name))}
    if not weights:
        return
    ownerless = []
    for name, entry in entries.items():
        if name in weights:
            continue
        owner = _owner(name, stems, modules)
        if owner:
            weight, part_name = owner
            weight.parts[part_name] = entry
        elif not is_for_activations(name) and not _BIAS.search(leaf_of(name)):
            ownerless.append(entry)

    unexplained = Unexplained(ownerless, (entry for entry in ownerless if _SCALE.search(entry.name)))
    for name, weight in weights.items():
        codes = entries[name]
        is_quantised = _is_quantised(weight, has_config)
        if is_quantised or _may_be_weight(codes):
            companions = unexplained.named_after(codes)
            # A module may have parameters of its own beside a matrix that is not its one weight.
            if _MODULE_WEIGHT.fullmatch(leaf_of(name)):
                companions += unexplained.in_module_of(codes)
            weight.parts.update({entry.name: entry for entry in companions})
            if is_quantised or companions or unexplained.may_have_scaled(codes):
                yield weight


def is_for_activations(name: str) -> bool:
    """Whether it is a scale or zero point for what a layer takes or gives, or for a KV cache."""
    return _FOR_ACTIVATIONS.fullmatch(leaf_of(name)) is not None


def is_for_a_weight(name: str) -> bool:
    return _FOR_A_WEIGHT.fullmatch(leaf_of(name)) is not None


def _is_part(name: str) -> bool:
    """Whether a name is that of a weight's scale, zero point or the like."""
    return bool(_SCALE.search(name) or _OTHER_PART.search(name)) and not is_for_activations(name)


def _may_be_codes(name: str, entry: Tensor | Skipped, entries: Entries) -> bool:
    """Whether an entry's type and name allow that it holds a quantised weight's codes."""
    if isinstance(entry, Tensor) and entry.quantised:
        return entry.quantised.name == "NVFP4"  # the one GGUF type whose scale lies outside it
    leaf = leaf_of(name)
    if isinstance(entry, Tensor):
        narrow = entry.format.bits == 8
    elif isinstance(entry, VerbatimTensor):
        narrow = type_name(entry) in _CONTAINERS and 0 not in entry.shape and not entry.unread
    else:
        narrow = entry.unread > 0
    if narrow:
        return not (_is_part(leaf) or is_for_activations(leaf) or ".quant_state." in name)
    # bitsandbytes may type its bytes as bf16.
    return leaf in _ONLY_CODES or f"{name}.absmax" in entries or f"{name}.quant_state.absmax" in entries


def _weight_from_codes(name: str, entry: Tensor | Skipped) -> StoredWeight:
    """Start a StoredWeight from its codes, under the name that the original weight had."""
    leaf = leaf_of(name)
    if leaf == "blocks" or leaf.endswith("_blocks"):
        return StoredWeight(name[: -len(".blocks")] or name, "blocks", {"blocks": entry})
    if _MODULE_WEIGHT.fullmatch(leaf) and leaf != "kernel":
        return StoredWeight(name.removesuffix(leaf) + "weight", leaf, {leaf: entry})
    return StoredWeight(name, "weight", {"weight": entry})


def _owner(
    name: str, stems: dict[str, StoredWeight], modules: dict[str, StoredWeight]
) -> tuple[StoredWeight, str] | None:
    """Find the weight that an entry is a part of, and the part's name within it.

    That is the weight whose name is the longest start of this one, or else that of its module.
    """
    for cut in reversed([match.start() for match in re.finditer(r"[._]", name)]):
        weight = stems.get(name[:cut])
        rest = name[cut + 1 :]
        if weight and _is_part(rest) and ("." not in rest or rest.startswith("quant_state.")):
            return weight, "weight" + name[cut:]
    leaf = leaf_of(name)
    weight = modules.get(module_of(name))
    return (weight, leaf) if weight and _is_part(leaf) else None


def _may_be_weight(codes: Tensor | Skipped) -> bool:
    """Whether an entry is fp8, or a matrix of bytes that is not named as a mask or as indices."""
    if isinstance(codes, VerbatimTensor):
        return (
            codes.dtype.itemsize == 1 and len(codes.shape) > 1 and not re.search(_NO_WEIGHT, leaf_of(codes.name), re.I)
        )
    return type_name(codes) in FP8


def _is_quantised(weight: StoredWeight, has_config: bool) -> bool:
    """Whether its name, its scales or the config show that codes stand for other values."""
    codes = weight.parts[weight.codes]
    if weight.codes in _ONLY_CODES or any(map(_SCALE.search, weight.parts)):
        return True
    if not isinstance(codes, Tensor | VerbatimTensor) or len(codes.shape) < 2:
        return False
    leaf = leaf_of(codes.name)
    if has_config and _may_be_weight(codes) and not _BIAS.search(leaf):  # a causal mask is often called bias
        return True
    is_named_so = _WEIGHT_LIKE.fullmatch(leaf) or leaf in ("W_q", "trellis")
    return isinstance(codes, VerbatimTensor) and bool(is_named_so)
