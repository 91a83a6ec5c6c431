"""What model runs on 32 built-in prompts cost, in plain fp32 passes over them. All use one core."""

from functools import partial
from pathlib import Path

import torch
import transformers
from support.timing import best_of, print_table

import numstab_core as ns
from numstab_core.analyses.trace.candidates import MOST_RECIPES_AND_FORMATS, trace_all_recipes
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.progress import silent
from numstab_core.models.inputs.built_in_texts import PROSE
from numstab_core.models.sources.loaded_model import from_module
from numstab_core.service.access import Access
from numstab_core.service.requests import InputSpec, PlanRequest, SourceSpec
from numstab_core.service.working import handlers

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M")
TEXTS = [entry.text for entry in PROSE[:32]]


@torch.no_grad()
def plain_pass(model, batches):
    for batch in batches:
        model(**batch)


def trace_costs(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = [{"input_ids": tokenizer(text, return_tensors="pt").input_ids, "use_cache": False} for text in TEXTS]
    times = best_of(2, plain=partial(plain_pass, model, batches), trace=partial(ns.trace, model, batches))
    times |= best_of(1, grid=partial(trace_all_recipes, from_module(model, batches), RunOptions(), silent))
    further = (times["grid"] - times["trace"]) / (MOST_RECIPES_AND_FORMATS - 1)
    plain = times["plain"]
    return name, f"{plain:.1f} s", f"{times['trace'] / plain:.1f}", f"{further / plain:.1f}"


def follow_up_costs(name):
    """The same job twice in one of the dashboard's workers. The second has the model and the reference's outputs."""
    request = PlanRequest(SourceSpec(name), InputSpec("\n".join(TEXTS)))
    job = partial(handlers.answer, request, Access(Path("uploads"), loopback=True), silent)
    first, second = best_of(1, first=job, second=job).values()
    return name, f"{first:.1f} s", f"{second:.1f} s", f"{second / first:.2f}"


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    headers = "model", "plain pass", "a trace (target 3)", "each further verdict of the grid (target 1.3)"
    print_table("Traces, in plain passes", headers, map(trace_costs, MODELS))
    headers = "model", "anew", "with the model kept", "ratio"
    print_table("A plan in the dashboard", headers, map(follow_up_costs, MODELS))
