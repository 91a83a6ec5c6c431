"""The GGUF example: a tiny Llama that has learnt a few texts, and three files of it, such as one might download."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from numstab_core.analyses.convert.convert import convert
from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.examples import catalogue
from numstab_core.models.inputs.built_in_texts import PROSE

_TEXTS = [example.text for example in PROSE]
_END = "</s>"
_VOCABULARY = 320
_CONTEXT = 256
_STEPS = 40
_FORMATS = {catalogue.GOOD_GGUF: "Q8_0", catalogue.SMALL_GGUF: "Q4_0", catalogue.FAULTY_GGUF: "Q8_0"}
_ROPE_BASE, _USUAL_ROPE_BASE = 500_000.0, 10_000.0


def write_llama(folder: Path) -> Path:
    tokenizer = _tokenizer()
    settings: dict[str, Any] = {
        "vocab_size": _VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": _CONTEXT,
        "rope_theta": _ROPE_BASE,
        "initializer_range": 0.1,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    windows = torch.tensor(tokenizer(_END.join(_TEXTS)).input_ids).unfold(dimension=0, size=_CONTEXT, step=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with transformers_silenced():
        for _ in range(_STEPS):
            tokens = windows[torch.randint(len(windows), (2,))]
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_TEXTS, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=_END, eos_token=_END)


def write_gguf(original: Path, folder: Path, address: str) -> Path:
    """The faulty file is from a converter that has fallen back on the usual base for RoPE."""
    shutil.copytree(original, folder)
    if address == catalogue.FAULTY_GGUF:
        config = folder / "config.json"
        config.write_text(config.read_text().replace(str(_ROPE_BASE), str(_USUAL_ROPE_BASE)))
    file = folder.with_suffix(".gguf")
    convert(folder, file, _FORMATS[address], inputs=_TEXTS[:2])
    return file
