"""Files of architectures that numstab reads, but writes only by a template. llama.cpp shows that they are faithful."""

import numpy as np

from numstab_core.base.progress import silent
from numstab_core.exporters.gguf.gguf_layout import GgufLayout
from numstab_core.exporters.gguf.gguf_writer import write_gguf
from numstab_core.files.llama_cpp.tensor_names import TensorNames
from numstab_core.models.sources.gguf.settings import settings_for
from numstab_core.models.sources.gguf.vocabulary import own_tokens, vocabulary_for
from numstab_core.numerics.formats import FP32
from tests.gguf_files.tiny_models import VOCABULARY, config_of, saved, tokenizer_of

_QWEN35 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
_QWEN35_KEYS = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 192,
    "full_attention_interval": 2,
    "rope.dimension_count": 8,
    "rope.dimension_sections": [2, 1, 1, 0],
}
_PLAIN_ROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "llama_4_scaling_beta": 0.0,
    "original_max_position_embeddings": 512,
}
# Each has llama.cpp's architecture, transformers' settings, and the file's further keys.
OTHERS = {
    "ministral3": ("mistral3", {"head_dim": 16, "rope_parameters": _PLAIN_ROPE}, {}),
    "qwen3_5_text": ("qwen35", _QWEN35, _QWEN35_KEYS),
    "mixtral": ("llama", {"num_local_experts": 4}, {}),
    "phi3": ("phi3", {"original_max_position_embeddings": 512}, {}),  # whose layout numstab does not know
}


def faithful_file(folder, model_type):
    """Save a tiny model in the folder, and its file in fp32 beside it. Returns the model and the file."""
    architecture, settings, keys = OTHERS[model_type]
    model = saved(folder, config_of(model_type, **settings), "qwen2")
    metadata = settings_for(model.config, architecture) | vocabulary_for(tokenizer_of("qwen2"), VOCABULARY)
    metadata |= own_tokens(tokenizer_of("qwen2"), metadata["tokenizer.ggml.tokens"], ends=[2])
    for key, value in keys.items():
        metadata[f"{architecture}.{key}"] = np.array(value, np.int32) if isinstance(value, list) else np.uint32(value)
    names = TensorNames(architecture, blocks=2)
    places = {name: names.place_of(name) for name, _ in model.named_parameters()}
    file = folder.with_suffix(".gguf")
    write_gguf(file, GgufLayout(model, metadata, places, FP32), {}, silent)
    return model, file
