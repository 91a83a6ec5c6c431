"""Plans against the usual rules of thumb, on sentences that no search saw. All of it is run by plain torch."""

import copy
import time
from collections import Counter

import torch
import transformers
from support.timing import print_table

import numstab_core as ns
from numstab_core.analyses.plan.fix_kinds import cast_fix, keep_in_fp32_fix
from numstab_core.backends.torch.precision.python_code import compile_fix, python_code
from numstab_core.models.inputs.built_in_texts import SOURCES_AND_TARGETS, TEXTS
from numstab_core.numerics.formats import FORMATS

PAIRS = [(example.text, example.target) for example in SOURCES_AND_TARGETS[:6]]
CASES = (
    ("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM, "fp16", 1e-4),
    ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, "bf16", 1e-3),
)
UNSEEN = (
    ("Which planet is nearest to the sun, and how long is its year?", "Mercury, whose year has 88 days."),
    ("translate English to German: The train leaves at seven, so please do not be late.", "Der Zug fährt um sieben."),
    ("Rain is due by noon, so take a coat. Will it be cold as well?", "No, it will stay mild."),
)


def keeping(model, format, names):
    """These modules in fp32, with their results cast back, as people do by hand."""
    code = python_code(keep_in_fp32_fix(cast_fix(format), dict(model.named_modules()), names, names, ()))
    return compile_fix(code)(copy.deepcopy(model))


def rules_of_thumb(model):
    norms = [name for name, module in model.named_modules() if "Norm" in type(module).__name__]
    lists = ((name, m) for name, m in model.named_modules() if name.count(".") == 1 and type(m) is torch.nn.ModuleList)
    ends = [f"{name}.{index}" for name, blocks in lists for index in (0, len(blocks) - 1)]
    return {"plain cast": [], "norms in fp32": norms, "first and last block in fp32": ends}


@torch.no_grad()
def kl(model, fixed, batches, autocast=None):
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        q = torch.cat([fixed(**batch).logits[0] for batch in batches]).double().log_softmax(-1)
    p = torch.cat([model(**batch).logits[0] for batch in batches]).double().log_softmax(-1)
    return f"{float((p.exp() * (p - q)).sum(-1).mean()):.2g}"


def size(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def measure(name, kind, format, max_kl):
    model = kind.from_pretrained(name, dtype=torch.float32, use_cache=False)
    tokenizer, seq2seq = transformers.AutoTokenizer.from_pretrained(name), model.config.is_encoder_decoder
    given, unseen = (
        [dict(tokenizer(text, text_target=target if seq2seq else None, return_tensors="pt")) for text, target in pairs]
        for pairs in (PAIRS if seq2seq else [(text, None) for text in TEXTS], UNSEEN)
    )
    runs, started = Counter(), time.perf_counter()
    hook = model.register_forward_pre_hook(
        lambda _, args, kwargs: runs.update([str(kwargs["input_ids"].tolist())]), with_kwargs=True
    )
    plan = ns.plan(model, given, format, max_kl)
    seconds = time.perf_counter() - started
    hook.remove()

    fixed = {rule: keeping(model, format, names) for rule, names in rules_of_thumb(model).items()}
    for fix in plan.fixes:
        if fix.met and fix.format == format:
            fixed[f"plan: {fix.kind}"] = compile_fix(fix.code)(copy.deepcopy(model))
    rows = [(rule, kl(model, low, unseen), f"{size(low) / size(model):.1%}") for rule, low in fixed.items()]
    rows.insert(3, ("autocast", kl(model, model, unseen, getattr(torch, FORMATS[format].dtype.name)), "100%"))
    print_table(f"{name} in {format}, for a KL of {max_kl:g}", ("fix", "KL", "bytes"), rows)
    print(f"\nThe search ran a batch at most {max(runs.values())} times (target: 30), and took {seconds:.0f} s.")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for case in CASES:
        measure(*case)
