"""What a diff costs, in plain forward passes of the same model on the same 256 tokens."""

import copy

import torch
import transformers
from support.timing import best_of, print_table

import numstab_core as ns

model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
inputs = {"input_ids": torch.randint(300, 8000, (1, 256), generator=torch.manual_seed(0))}
faulty = copy.deepcopy(model)
faulty.model.layers[15].mlp.act_fn = torch.nn.GELU()
candidates = {"fp32": copy.deepcopy(model), "fp16": copy.deepcopy(model).half()}
candidates |= {"fp32, with a fault": faulty, "fp16, with a fault": copy.deepcopy(faulty).half()}

if __name__ == "__main__":
    work = {name: lambda other=other: ns.diff(model, other, inputs) for name, other in candidates.items()}
    seconds = best_of(2, forward=torch.no_grad()(lambda: model(**inputs)), **work)
    rows = [(name, f"{seconds[name]:.1f} s", f"{seconds[name] / seconds['forward']:.1f}", "10") for name in candidates]
    print_table("Diff of SmolLM2-135M", ("candidate", "time", "forward passes", "at most"), rows)
