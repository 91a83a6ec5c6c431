"""One recipe and format on distilgpt2 at 128 tokens, blame included, in fp32 forward passes. Linux only."""

import resource
from functools import partial

import torch
from support.timing import best_of, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

import numstab_core as ns

MODEL = "distilbert/distilgpt2"
TEXT = "Floating point numbers have limited precision, so small rounding errors can accumulate in deep networks. "

if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    inputs = {"input_ids": AutoTokenizer.from_pretrained(MODEL)(TEXT * 9, return_tensors="pt").input_ids[:, :128]}
    inputs["use_cache"] = False
    traces = {
        f"{r} {f}": partial(ns.trace, model, inputs, f, r) for r in ("cast", "autocast") for f in ("fp16", "bf16")
    }
    times = best_of(4, forward=torch.no_grad()(partial(model, **inputs)), **traces)
    rows = [(name, f"{seconds:.2f} s", f"{seconds / times['forward']:.1f}") for name, seconds in times.items()]
    print_table("Trace cost (target: at most 8 forward passes)", ("run", "time", "forward passes"), rows)
    print(f"\nPeak memory of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")
