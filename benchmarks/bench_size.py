"""The memory and time of models and texts too large to keep whole, beside their forecasts. Linux only.

It writes a checkpoint of 13.5 GB to a temporary folder, or to the folder that is given, where it is kept.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from support.timing import print_table

PLANTED, SMOL = "model.layers.20.mlp.down_proj", "HuggingFaceTB/SmolLM2-135M"

# Memory is the process's own: the highest RssAnon, which leaves out mapped files, sampled every 10 ms.
# Time is the processor's, on one core.
_PROGRAM = """
import json, re, sys, threading, time, torch, numstab_core as ns
peak, said = 0, []
def watch():
    global peak
    while not time.sleep(0.01):
        peak = max(peak, int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
threading.Thread(target=watch, daemon=True).start()
def progress(share, text):
    said.extend(re.findall("Expect about ([^:]*)", text)[: not said])
model, start = sys.argv[1], time.process_time()
ids = lambda count, seed=0: {{"input_ids": torch.randint(32000, (1, count), generator=torch.manual_seed(seed))}}
{statement}
print(json.dumps([time.process_time() - start, peak * 1024 / 1e9, said[0], answer]))
"""
_TRACE = """run = ns.trace(model, ids({tokens}), progress=progress)
answer = run.verdict + "".join(f", {{f.kind}} in {{f.module}}" for f in run.findings[:1])"""
_PLAN = """plan = ns.plan(model, [ids(128), ids(128, 1)], progress=progress)
answer = f"{'met' if plan.met else 'not met'}: {plan.fixes[0].summary}" """
_QUANTIZE = """batches = [ids(256, seed) for seed in range(4)]
found = ns.quantize(model, model + "{ending}", bits=5, inputs=batches, progress=progress)
answer = f"{{found.bits:.2f}} bits, {{found.bytes / 1e9:.2f}} GB" """
_DIFF = """run = ns.diff(model, model, ids({tokens}), format="bf16", progress=progress)
answer = run.verdict + f", parting at {{run.details['first_divergence']}}" """
_ONE_CORE = os.environ | {"OMP_NUM_THREADS": "1"}
ONE_BILLION = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}


def write_llama(folder: Path, planted: str = "", **sizes: int) -> None:
    """Random weights in bf16, a layer to a shard. One row of `planted` gives values past fp16's largest."""
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16", **sizes)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in transformers.LlamaForCausalLM(config).named_parameters()}
    generator, shards = torch.manual_seed(0), {}
    pool = (torch.randn(200_000_000, generator=generator) * 0.005).bfloat16()  # each matrix is a window on it
    for name in shapes:
        part = name.split(".")[2] if ".layers." in name else "ends"
        shards.setdefault(f"model-{part}.safetensors", []).append(name)

    def weight(name: str) -> torch.Tensor:
        if len(shape := shapes[name]) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        start = int(torch.randint(len(pool) - shape.numel(), (), generator=generator))
        values = pool[start : start + shape.numel()].reshape(shape) * (200 if "embed" in name else 1)
        if name == f"{planted}.weight":
            values[7] *= 2.0**21
        return values

    for file, names in shards.items():
        save_file({name: weight(name) for name in names}, folder / file)
    index = {"weight_map": {name: file for file, names in shards.items() for name in names}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)


def row(title: str, model: object, statement: str, target_gb: int) -> tuple[str, ...]:
    printed = subprocess.check_output(
        [sys.executable, "-c", _PROGRAM.format(statement=statement), str(model)], env=_ONE_CORE
    )
    print(title, printed.decode(), end="", file=sys.stderr)  # the table is an hour away
    seconds, gigabytes, forecast, answer = json.loads(printed)
    return title, f"{gigabytes:.1f} GB", f"under {target_gb} GB", f"{seconds:.0f} s", forecast, answer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else temporary)
        if not (folder / "config.json").exists():
            write_llama(folder, PLANTED)
        (small := Path(temporary, "1b")).mkdir()
        write_llama(small, **ONE_BILLION, vocab_size=49152)
        transformers.AutoTokenizer.from_pretrained(f"{SMOL}-Instruct").save_pretrained(small)  # which a GGUF needs
        rows = [
            row("SmolLM2-135M, 2,048 tokens", SMOL, _TRACE.format(tokens=2048), 5),
            row("7B, trace of 128 tokens", folder, _TRACE.format(tokens=128), 6),
            row("SmolLM2-135M, diff of 2,048 tokens", SMOL, _DIFF.format(tokens=2048), 5),
            row("7B, diff of 128 tokens", folder, _DIFF.format(tokens=128), 6),
            row("1B, quantize to GGUF on 4 batches of 256", small, _QUANTIZE.format(ending=".gguf"), 4),
            row("1B, the same to a folder", small, _QUANTIZE.format(ending="-out"), 4),
            row("7B, plan on 2 batches of 128", folder, _PLAN, 6),
        ]
    print_table(f"Size (planted: {PLANTED})", ("run", "memory", "target", "time", "forecast", "answer"), rows)
