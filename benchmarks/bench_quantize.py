"""`quantize` beside nearest rounding and NVIDIA ModelOpt, on SmolLM2-135M. Plain torch measures every KL.

The text is Python's own documentation, and for another domain, the built-in prose.
"""

import copy
import pydoc_data.topics
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import modelopt.torch.quantization as mtq
import pandas as pd
import torch
import transformers
from support.timing import print_table

import numstab_core as ns
from numstab_core.models.inputs.built_in_texts import PROSE

MODEL, TOKENS, BITS = "HuggingFaceTB/SmolLM2-135M", 256, 5.2
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
original = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)


def windows(text: str, count: int) -> list[dict[str, torch.Tensor]]:
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    return [{"input_ids": ids[:, start : start + TOKENS]} for start in range(0, ids.shape[1], ids.shape[1] // count)][
        :count
    ]


documentation = windows(" ".join(text for _, text in sorted(pydoc_data.topics.topics.items())), 14)
same, given = documentation[2::3], [batch for place, batch in enumerate(documentation) if place % 3 != 2]
calibration = [batch for place, batch in enumerate(given) if place not in (5, 9)]  # `quantize` holds those two out
other = windows("\n".join(example.text for example in PROSE), 4)
expected = {id(batch): original(**batch).logits.log_softmax(-1) for batch in same + other}


@torch.no_grad()
def kl(model: torch.nn.Module, batches: list[dict[str, torch.Tensor]]) -> float:
    pairs = ((expected[id(batch)], model(**batch).logits.float().log_softmax(-1)) for batch in batches)
    return float(torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs]).mean())


def ours(formats: str, **options: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = ns.quantize(MODEL, folder, formats, inputs=given, **options)
        seconds = time.perf_counter() - start
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        figures = {"bits": result.bits, "same": kl(loaded, same), "other": kl(loaded, other), "seconds": seconds}
    return figures | ({"measured over estimate": result.held_out.kl / result.estimate} if "," in formats else {})


def in_groups_of_64(config: dict) -> dict:
    config = copy.deepcopy(config)
    for entry in config["quant_cfg"]:
        if "block_sizes" in (entry.get("cfg") or {}):
            entry["cfg"]["block_sizes"][-1] = 64
    return config


def theirs(quantise) -> dict[str, float]:
    model, start = copy.deepcopy(original).requires_grad_(True), time.perf_counter()
    quantise(model)
    seconds, layers = time.perf_counter() - start, model.model.layers.modules()
    weights = [(layer.weight.numel(), layer.weight_quantizer) for layer in layers if hasattr(layer, "weight_quantizer")]
    bits = sum(size * ({4: 4.25, 8: 8}[own.num_bits] if own.is_enabled else 16) for size, own in weights)
    return {
        "bits": bits / sum(size for size, _ in weights),
        "same": kl(model, same),
        "other": kl(model, other),
        "seconds": seconds,
    }


def awq(model: torch.nn.Module) -> None:
    mtq.quantize(model, in_groups_of_64(mtq.INT4_AWQ_CFG), lambda own: [own(**batch) for batch in calibration])


def auto_quantize(model: torch.nn.Module) -> None:
    """Its bits leave out the scales, so its 5.0 are 5.2 with them. They count the head, at 16."""
    head = model.lm_head.weight.numel() / model.num_parameters()
    mtq.auto_quantize(
        model,
        constraints={"effective_bits": 5.0 * (1 - head) + 16 * head},
        quantization_formats=[in_groups_of_64(mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG), mtq.INT8_WEIGHT_ONLY_CFG],
        data_loader=[batch | {"labels": batch["input_ids"]} for batch in calibration],
        forward_step=lambda own, batch: own(**batch),
        loss_func=lambda output, batch: output.loss,
        disabled_layers=["*lm_head*"],
    )


def rank_correlation() -> float:
    """Of a trace's shares with the KL of each layer rounded alone, in every third block."""
    shares = ns.trace(MODEL, same[:2], "int4:group64").table.groupby("module")["share"].sum()
    alone = {}
    for name, layer in original.named_modules():
        if isinstance(layer, torch.nn.Linear) and ".layers." in name and int(name.split(".")[2]) % 3 == 2:
            weight, layer.weight.data = layer.weight.data, torch.from_numpy(ns.cast(layer.weight, "int4:group64"))
            alone[name], layer.weight.data = kl(original, same[:2]), weight
    return pd.Series(alone).rank().corr(shares[list(alone)].rank())


if __name__ == "__main__":
    torch.set_num_threads(1)
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        found = {
            "ModelOpt auto_quantize": theirs(auto_quantize),
            "numstab, a mix": ours("int4:group64,int8:channel", bits=BITS),
            "ModelOpt AWQ": theirs(awq),
            "numstab, int4 to nearest": ours("int4:group64", rounding="nearest"),
            "numstab, int4": ours("int4:group64"),
        }
        torch.set_num_threads(2)
        found["numstab, int4, on two cores"] = ours("int4:group64")
    table = pd.DataFrame(found).T
    cells = [(name, *("" if pd.isna(value) else f"{value:.3g}" for value in row)) for name, row in table.iterrows()]
    print_table("KL on held-out text of the same and of another domain", ("method", *table.columns), cells)

    def ratios(above: str, below: str, target: str) -> tuple[str, ...]:
        return (
            f"{above} / {below}",
            *(f"{found[above][key] / found[below][key]:.2f}" for key in ("same", "other", "seconds")),
            target,
        )

    rows = [
        ratios("numstab, int4", "numstab, int4 to nearest", "KL 0.5"),
        ratios("numstab, int4", "ModelOpt AWQ", "KL 1"),
        ratios("numstab, a mix", "ModelOpt auto_quantize", "KL 0.6, time 2"),
        ratios("numstab, int4, on two cores", "numstab, int4", "time 0.59"),
    ]
    print_table("Ratios", ("", "same", "other", "time", "at most"), rows)
    print(f"Layer ranks against rounding each alone: {rank_correlation():.2f} (at least 0.9)", flush=True)
