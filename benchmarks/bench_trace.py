"""A whole trace of 32 built-in prompts, blame included, in plain fp32 passes over them."""

from functools import partial

import torch
import transformers
from support.timing import best_of, print_table

import numstab_core as ns
from numstab_core.models.inputs.built_in_texts import PROSE

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M")
PROMPTS = 32


@torch.no_grad()
def plain_pass(model, batches):
    for batch in batches:
        model(**batch)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    rows = []
    for name in MODELS:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = (tokenizer(entry.text, return_tensors="pt").input_ids for entry in PROSE[:PROMPTS])
        batches = [{"input_ids": each, "use_cache": False} for each in ids]
        times = best_of(2, plain=partial(plain_pass, model, batches), trace=partial(ns.trace, model, batches))
        rows.append(
            (name, *(f"{seconds:.1f} s" for seconds in times.values()), f"{times['trace'] / times['plain']:.1f}")
        )
    print_table("A trace in fp16 (target: 3 passes)", ("model", "plain pass", "trace", "passes"), rows)
