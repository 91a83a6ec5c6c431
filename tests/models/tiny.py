"""Small Hugging Face models with random weights, saved as a user would have them."""

import string
import tempfile
from pathlib import Path

import torch
import transformers

LETTERS = string.ascii_lowercase + string.digits
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
FOR_TEXT = SMALL | {"vocab_size": len(VOCABULARY), "initializer_range": 0.4}


def tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        return transformers.BertTokenizer(str(lines(Path(folder, "vocab.txt"), VOCABULARY)))


def saved(folder, kind, change=None, **settings):
    """The model, which is also in `folder` with the tokenizer."""
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval().requires_grad_(False)
    if change:
        change(model)
    model.save_pretrained(folder)
    if model.main_input_name == "input_ids":
        tokenizer().save_pretrained(folder)
    return model


def words(count, seed=0, length=4):
    """So many texts of random words."""
    letters = torch.randint(26, (count, length, 3), generator=torch.manual_seed(seed)).tolist()
    return [" ".join("".join(LETTERS[index] for index in word) for word in text) for text in letters]


def lines(path, texts):
    path.write_text("".join(f"{text}\n" for text in texts))
    return path
