"""What model runs on 32 built-in prompts cost, in plain fp32 passes over them. All use one core."""

from functools import partial
from pathlib import Path

import torch
import transformers
from support.timing import best_of, print_table

import numstab_core as ns
from numstab_core.analyses.trace.candidates import MOST_RECIPES_AND_FORMATS, trace_all_recipes
from numstab_core.analyses.trace.scheme_verdicts import judge_schemes
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.progress import silent
from numstab_core.engine.quantising.schemes import USUAL_SCHEMES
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
    kept = from_module(model, batches)  # as the dashboard has it, once the recipes have run
    kept.executable.keep_outputs()
    list(kept.executable.run(kept.batches))
    times |= best_of(1, schemes=partial(judge_schemes, kept, USUAL_SCHEMES, RunOptions(), silent))
    plain = times["plain"]
    costs = times["trace"], further, times["schemes"] / len(USUAL_SCHEMES)
    return name, f"{plain:.1f} s", *(f"{seconds / plain:.1f}" for seconds in costs)


def follow_up_costs(name):
    """The same job twice in one of the dashboard's workers. The second has the model and the reference's outputs."""
    request = PlanRequest(SourceSpec(name), InputSpec("\n".join(TEXTS)))
    job = partial(handlers.answer, request, Access(Path("uploads"), loopback=True), silent)
    first, second = best_of(1, first=job, second=job).values()
    return name, f"{first:.1f} s", f"{second:.1f} s", f"{second / first:.2f}"


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    headers = "model", "plain pass", "a trace (3)", "each further recipe (1.3)", "each scheme (1.3)"
    print_table("Traces in plain passes, with their targets", headers, map(trace_costs, MODELS))
    headers = "model", "anew", "with the model kept", "ratio"
    print_table("A plan in the dashboard", headers, map(follow_up_costs, MODELS))
