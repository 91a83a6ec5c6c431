"""Tiny models of the families whose layers vLLM names in its own way, or holds in classes of its own."""

import transformers
from safetensors.torch import load_file, save_file

from tests.models import tiny

TEXT = tiny.FOR_TEXT | {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 64}
SIGLIP = tiny.SMALL | {"hidden_size": 128, "intermediate_size": 256, "image_size": 16, "patch_size": 4}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
}
QWEN_VISION = {"depth": 2, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2, "out_hidden_size": 128}

FAMILIES = {
    "llama": ("LlamaForCausalLM", DECODER),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    ),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}),
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": DECODER | LINEAR_ATTENTION, "vision_config": QWEN_VISION},
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": DECODER, "vision_config": SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 4},
    ),
    "bert": ("BertModel", TEXT),
    "bert_classifier": ("BertForSequenceClassification", TEXT),
    "roberta_classifier": ("XLMRobertaForSequenceClassification", TEXT),
}


def saved(family, folder):
    """The family's model, which is also in `folder`."""
    class_name, settings = FAMILIES[family]
    model = tiny.saved(folder, getattr(transformers, class_name), **settings)
    if family == "gemma3":  # as it is published. vLLM refuses the names that save_pretrained gives a new one.
        tensors = load_file(folder / "model.safetensors")
        renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): x for name, x in tensors.items()}
        save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    return model
