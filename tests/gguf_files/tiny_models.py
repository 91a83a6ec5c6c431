"""Tiny language models with tokenizers of each kind, and ways to alter their GGUF files."""

import json
from functools import cache

import gguf
import numpy as np
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from numstab_core.models.inputs.built_in_texts import PROSE

TEXTS = [example.text for example in PROSE]
HELD_OUT = TEXTS[::-4][: len(TEXTS) // 4]  # by `quantize`, if it is given no inputs
CHAT = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 800
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
GEMMA = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 2e3},
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
# Each has transformers' name for the model, the kind of its tokenizer, and its settings.
KINDS = {
    "llama": ("llama", "smollm", {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 1e5}}),
    "llama3": ("llama", "llama3", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", "sentencepiece", {"head_dim": 32, "sliding_window": None}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", "qwen2", {"head_dim": 32, **EXPERTS}),
    "gemma3": ("gemma3_text", "gemma", GEMMA),
    "gpt2": ("gpt2", "gpt2", {}),
}


def _byte_level(kind):
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
    steps = [pre_tokenizers.Digits(individual_digits=True)] if kind == "smollm" else []
    if kind in ("llama3", "qwen2"):
        digits = r"\p{N}{1,3}" if kind == "llama3" else r"\p{N}"
        steps = [pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", digits)), "isolated")]
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind in ("gpt2", "smollm"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*steps, bytes_]), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=790, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


def _sentencepiece(kind):
    """As transformers converts one: any two tokens merge into a third, the likeliest third first."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(TEXTS[:20], trainers.BpeTrainer(vocab_size=520, show_progress=False))
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    ids = {token: index for index, token in enumerate([*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])}
    splits = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    prefix = [] if kind == "gemma" else [normalizers.Prepend("▁")]
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


@cache
def tokenizer_of(kind):
    tokenizer = _sentencepiece(kind) if kind in ("sentencepiece", "gemma") else _byte_level(kind)
    if kind in ("llama3", "sentencepiece", "gemma"):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=SPECIAL[3:],
        chat_template=None if kind == "gpt2" else CHAT,
    )


def config_of(model_type, **settings):
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512} if model_type == "gpt2" else SIZES
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    return transformers.AutoConfig.for_model(model_type, **sizes | tokens | settings)


def saved(folder, config, tokenizer, auto_class=transformers.AutoModelForCausalLM):
    """Save a random model, in which every weight and setting matters to the output, and return it."""
    torch.manual_seed(0)
    model = auto_class.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (0.2 if weight.dim() == 1 else 0.8 * min(weight.shape[-2:]) ** -0.5)
    model.save_pretrained(folder)
    tokenizer_of(tokenizer).save_pretrained(folder)
    return model


def with_tokenizer_changed(folder, change):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    change(tokenizer)
    tokenizer.save_pretrained(folder)


def tiny(folder, kind, **settings):
    model_type, tokenizer, usual = KINDS[kind]
    return saved(folder, config_of(model_type, **json.loads(json.dumps(usual)) | settings), tokenizer)


def altered(source, destination, architecture=None, settings=None, tensors=None):
    """Copy a GGUF file through the gguf library, with other settings and tensors. None drops one.

    A key that starts with a dot is under the architecture. A tensor's entry is a function of its values.
    """
    reader = gguf.GGUFReader(source)
    old = reader.fields["general.architecture"].contents()
    new = architecture or old
    values = {key.removeprefix(old): (field.contents(), field.types[0]) for key, field in reader.fields.items()}
    values |= {
        key: (value, value is None or gguf.GGUFValueType.get_type(value)) for key, value in (settings or {}).items()
    }
    writer = gguf.GGUFWriter(destination, new)
    for key, (value, kind) in values.items():
        if value is not None and not key.startswith(("GGUF.", "general.architecture")):
            kind = gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind
            writer.add_key_value(new + key if key.startswith(".") else key, value, kind)
    for tensor in reader.tensors:
        change = (tensors or {}).get(tensor.name, lambda values: values)
        if change:
            data = change(tensor.data).copy()
            writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type if data.dtype == np.uint8 else None)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return destination


def with_vocabulary_cut(source, destination, size):
    """Copy a GGUF file with only its first tokens, and their rows."""
    fields = gguf.GGUFReader(source).fields
    lists = (f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "scores"))
    settings = {key: fields[key].contents()[:size] for key in lists if key in fields}
    tensors = dict.fromkeys(("token_embd.weight", "output.weight"), lambda rows: rows[:size])
    return altered(source, destination, settings=settings, tensors=tensors)


def kl(expected, actual):
    """The mean KL between two sets of logits, in plain torch."""
    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


def overflowing(folder):
    """A Llama that is saved in fp32, and whose output in fp16 is NaN."""
    model = tiny(folder, "llama")
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight *= 3e3
        model.model.layers[0].mlp.gate_proj.weight *= 3e3
        model.model.layers[0].mlp.down_proj.weight /= 1e5
    model.save_pretrained(folder)
    return model
