"""Plans for ONNX graphs beside other converters, all in true fp16; a plan's time; and memory by the number of nodes.

ModelOpt's AutoCast is included if its `onnx` extra is installed.
"""

import logging
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import transformers
from huggingface_hub import snapshot_download
from onnxruntime.transformers.float16 import convert_float_to_float16
from support.apart import measured
from support.timing import print_table

import numstab_core as ns
from numstab_core.backends.onnx.reading import read_graph
from numstab_core.models.inputs.built_in_texts import TEXTS

sys.path.append(str(Path(__file__).parents[1]))
from tests.analyses.onnx import piper


def by_onnxruntime(path, target, inputs):
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), target)


def by_autocast(path, target, inputs):
    from modelopt.onnx.autocast import convert_to_mixed_precision

    logging.disable(logging.WARNING)
    np.savez(data := target.with_suffix(".npz"), **inputs[0])
    onnx.save(convert_to_mixed_precision(str(path), keep_io_types=True, calibration_data=str(data)), target)


def wide_nodes(path):
    graph = read_graph(path, path.name)
    floats = (set(node.outputs) & graph.floats for node in graph.nodes.values() if node.op != "Cast")
    return sum(bool(names) and names.isdisjoint(graph.typed) for names in floats)


def compare(name, path, given, unseen, min_sqnr_db, folder):
    def by_plan(path, target, inputs):
        plan = ns.plan(path, inputs, min_sqnr_db=min_sqnr_db, output_kind="values")
        ns.convert(path, target, plan=plan, inputs=inputs[:1])

    rows = []
    for way, convert in {"onnxruntime": by_onnxruntime, "AutoCast": by_autocast, "plan": by_plan}.items():
        target, start = folder / f"{name}_{way}.onnx", time.perf_counter()
        try:
            convert(path, target, given)
        except Exception as error:
            rows.append((way, f"fails: {type(error).__name__}", "", "", ""))
            continue
        seconds = time.perf_counter() - start
        outputs = (ns.diff(path, target, batch, output_kind="values").details["output"] for batch in unseen)
        errors = ", ".join(each.get("status") or f"{each['sqnr_db']:.1f}" for each in outputs)
        rows.append(
            (way, errors, f"{target.stat().st_size / path.stat().st_size:.1%}", wide_nodes(target), f"{seconds:.0f} s")
        )
    print_table(name, ("converter", "SQNR on each unseen input, dB", "bytes", "nodes in fp32", "time"), rows)


def plans_for_piper(path, sentences, folder):
    """Each plan gets eight sentences in a row, and is tried on the ten others."""
    rows = []
    for first in range(0, len(sentences), 3):
        turned = sentences[first:] + sentences[:first]
        start = time.perf_counter()
        plan = ns.plan(path, turned[:8], min_sqnr_db=40, output_kind="values")
        seconds = time.perf_counter() - start
        ns.convert(path, target := folder / f"piper_{first}.onnx", plan=plan, inputs=turned[0])
        sqnrs = piper.each_sqnr(path, target, turned[8:])
        size, holding = f"{plan.bytes / plan.fp32_bytes:.0%}", sum(sqnr >= 40 for sqnr in sqnrs)
        rows.append((first + 1, plan.met, holding, f"{np.min(sqnrs):.0f}", size, f"{seconds:.0f} s"))
    columns = ("first sentence", "met", "new ones that hold", "the worst, dB", "bytes", "time")
    print_table("Piper at 40 dB (target: 9 of 10)", columns, rows)


def memory_by_nodes(folder):
    rows = []
    for count in (100, 1000):
        nodes = " ".join(f"x{n + 1} = Sin(x{n})" for n in range(count))
        text = f"g (float[1000, 1000] x0) => (float[1000, 1000] x{count}) {{ {nodes} }}"
        onnx.save(
            onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}'), path := folder / "chain.onnx"
        )
        work = "import numpy as np; x = np.ones((1000, 1000), 'f4'); ns.trace(path, x); ns.plan(path, x, min_sqnr_db=1)"
        rows.append((count, f"{4 * count:,} MB", f"{measured(work, path, turns=1)[1]:,.0f} MB"))
    print_table("A trace and a plan of a chain", ("nodes", "all results", "peak of the process"), rows)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    minilm = Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["onnx/model.onnx", "*.json", "*.txt"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(minilm)
    texts = [dict(tokenizer([text, text[:40]], padding=True, return_tensors="np")) for text in TEXTS[:6]]
    voice = Path(snapshot_download(piper.REPOSITORY, allow_patterns=f"{piper.FILE}*"), piper.FILE)
    spoken = piper.spoken(voice)
    with TemporaryDirectory() as scratch:
        compare("MiniLM", minilm / "onnx/model.onnx", texts[:4], texts[4:], 50, Path(scratch))
        compare("Piper", voice, spoken[:8], spoken[8:10], 40, Path(scratch))
        memory_by_nodes(Path(scratch))
        plans_for_piper(voice, spoken, Path(scratch))
