"""What the name of a module, a class or an input suggests that it is. A new naming convention is added here.

These guesses are about models that run. Those about stored tensors are in tensors/naming.py.
"""

import re

from numstab_core.results.vocabulary import OpType

EPSILON_ATTRIBUTES = ("eps", "variance_epsilon", "epsilon")  # where a norm holds its epsilon

_HEADS = ("lm_head", "head", "classifier")
_TIMM_HEADS = (*_HEADS, "fc")
_ROUTERS = ("gate", "router", "shared_expert_gate")
_OP_TYPES_OF_CLASSES = (OpType.NORM, OpType.ATTENTION, OpType.ACTIVATION, OpType.LOSS)
# Runtimes multiply by each of these sets of sibling layers in one kernel.
_FUSED_LAYERS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)

_BATCH_AXIS = re.compile("batch|^[nb]$|^bs$", re.IGNORECASE)
_TIME_AXIS = re.compile("seq|time")
_LENGTH_INPUT = re.compile("length|_lens?$")
_SOUND_INPUT = re.compile("input_values|audio|wav|sample")
_SAMPLE_RATE_INPUT = re.compile("sr|sampl(e|ing)_rate")
_POSITION_INPUT = re.compile("position_ids|cache_position")
_ZERO_INPUT = re.compile("token_type|segment_ids|^past|use_cache|padding_mask")
_IMPLIED_INPUT = re.compile("attention_mask|token_type_ids|position_ids|^past|use_cache|cache_position|pixel_mask")

# The fields of a model's output, as transformers names them.
_LOSS_OUTPUT = re.compile(r"(?<![a-z])loss(?:es)?(?![a-z])")
_CACHE_OUTPUT = re.compile("past_key_values|^cache(?:_params)?$")
_INNER_OUTPUT = re.compile("hidden_state|attentions|router_logits|rope_deltas|image_outputs|video_outputs")
_NEVER_LOGITS_OUTPUT = re.compile("hidden_state|pooler_output|embed|boxes|wav|audio|mel|depth")


# Modules, by their path


def is_in_head(module: str) -> bool:
    """Whether the module is the model's head or a part of it, for a model that cannot say where its head is."""
    return module.partition(".")[0] in _HEADS


def is_in_timm_head(module: str) -> bool:
    """Whether the module is in the head of a timm model that transformers wraps."""
    return module.partition("timm_model.")[2].partition(".")[0] in _TIMM_HEADS


def is_in_adapter(module: str) -> bool:
    return any(part.startswith("lora_") for part in module.split("."))


def is_often_unused(module: str) -> bool:
    """Whether models often carry such a module and never call it: a pooler, or a layer that an adapter replaces."""
    return module.rpartition(".")[2] in ("pooler", "original_module")


def may_be_router(last_part: str) -> bool:
    """Whether a module with this last part of a path is a router, provided that it stands beside experts."""
    return last_part in _ROUTERS


def belongs_to_vision_tower(path: str) -> bool:
    """Whether a module or a weight is in the part of a model that sees pictures, where another part reads text."""
    return "vision" in path or "visual" in path


def belongs_to_experts(path: str) -> bool:
    """Whether a module or a weight is part of the experts of a mixture-of-experts layer."""
    return "experts" in path


def experts_holding(layer: str) -> str | None:
    """The path of the list of experts that the layer is in, if any."""
    match = re.match(r"(.*\bexperts)\.", layer)
    return match[1] if match else None


def fused_siblings(last_part: str) -> tuple[str, ...]:
    """The names of the layers that a runtime fuses with this one, itself included."""
    return next((names for names in _FUSED_LAYERS if last_part in names), (last_part,))


def is_epsilon_setting(key: str) -> bool:
    """Whether a key of a Hugging Face config holds an epsilon."""
    return "eps" in key


# Modules, by their class


def is_attention_class(module_class: str) -> bool:
    return "attention" in module_class.lower()


def is_norm_class(module_class: str) -> bool:
    return "Norm" in module_class


def is_linear_class(module_class: str) -> bool:
    return "Linear" in module_class


def is_embedding_class(module_class: str) -> bool:
    return "Embedding" in module_class


def is_router_class(module_class: str) -> bool:
    return "Router" in module_class


def is_experts_class(module_class: str) -> bool:
    return "Experts" in module_class


def op_type_of_class(module_class: str) -> OpType | None:
    """What the ops in a module add up to, if its class says: a norm, attention, an activation or a loss."""
    return next((op_type for op_type in _OP_TYPES_OF_CLASSES if op_type in module_class.lower()), None)


def class_suggested_by(module: str) -> str:
    """What stands in for a module's class where only its name is known, as in an ONNX graph."""
    return module.replace("attn", "attention")


# Inputs, their axes, and outputs


def is_mask_input(name: str) -> bool:
    return "mask" in name


def is_cache_input(name: str) -> bool:
    return name.startswith("past")


def is_decoder_input(name: str) -> bool:
    return "decoder" in name


def is_length_input(name: str) -> bool:
    return _LENGTH_INPUT.search(name) is not None


def is_position_input(name: str) -> bool:
    return _POSITION_INPUT.search(name) is not None


def is_sample_rate_input(name: str) -> bool:
    return _SAMPLE_RATE_INPUT.fullmatch(name) is not None


def is_usually_zero_input(name: str) -> bool:
    """Whether the input is all zeros for a single text without padding or a cache."""
    return _ZERO_INPUT.search(name) is not None


def is_implied_input(name: str) -> bool:
    """Whether the input follows from the tokens or pixels, so that nothing is invented in making it up."""
    return _IMPLIED_INPUT.search(name) is not None


def is_sound_axis(input_name: str, axis: str) -> bool:
    return _SOUND_INPUT.search(f"{input_name} {axis}") is not None


def is_batch_axis(axis: int | str) -> bool:
    """Whether an axis, given by its fixed size or its name, counts examples."""
    return axis == 1 or _BATCH_AXIS.search(str(axis)) is not None


def is_time_axis(axis: str) -> bool:
    return _TIME_AXIS.search(axis) is not None


def is_logits_output(name: str) -> bool:
    return "logits" in name


def is_never_logits_output(name: str) -> bool:
    """Whether the output is something else than logits, whatever its shape: embeddings, boxes or sound, say."""
    return _NEVER_LOGITS_OUTPUT.search(name) is not None


def is_loss_output(name: str) -> bool:
    return _LOSS_OUTPUT.search(name) is not None


def is_cache_output(name: str) -> bool:
    return _CACHE_OUTPUT.search(name) is not None


def is_auxiliary_output(name: str) -> bool:
    """Whether the output only comes beside a model's main one, as a cache, attention weights or a loss do."""
    return _INNER_OUTPUT.search(name) is not None or is_cache_output(name) or is_loss_output(name)
