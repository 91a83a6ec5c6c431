"""ONNX in 8 bits beside onnxruntime's own quantisers, each in a plain session on inputs that none of them saw.

ResNet-50 gets crops of the built-in drawings, or of the pictures in a folder that is given as the argument.
"""

import logging
import pydoc_data.topics
import sys
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import snapshot_download
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantType
from PIL import Image
from support.timing import best_of, print_table

import numstab_core as ns
from numstab_core.models.inputs.vision.drawings import drawings

CALIBRATED_CROPS, HELD_OUT_CROPS = 32, 200


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def outputs_of(session, batches):
    """A row for each picture, or for each token that is no padding."""
    outputs = ((session.run(None, batch)[0], batch.get("attention_mask")) for batch in batches)
    return np.concatenate([output if mask is None else output[mask > 0] for output, mask in outputs])


def compare(title, original, ways, batches, folder, with_labels=False):
    reference = session_of(original)
    expected = outputs_of(reference, batches).astype(np.float64)
    rows = []
    for index, (name, write) in enumerate(ways.items()):
        start = time.perf_counter()
        write(path := folder / f"{title}-{index}.onnx")
        seconds = time.perf_counter() - start
        session = session_of(path)
        found = outputs_of(session, batches)
        sqnr = 10 * np.log10(np.square(expected).sum() / np.square(found - expected).sum())
        times = best_of(
            7,
            own=lambda session=session: outputs_of(session, batches[:8]),
            fp32=lambda: outputs_of(reference, batches[:8]),
        )
        row = (name, f"{path.stat().st_size / 1e6:.1f}", f"{sqnr:.1f}", f"{times['own'] / times['fp32']:.2f}")
        changed = (f"{(expected.argmax(1) != found.argmax(1)).sum()} of {len(found)}",) if with_labels else ()
        rows.append((*row, f"{seconds:.0f} s", *changed))
    columns = ("written by", "MB", "SQNR, dB", "time, fp32 being 1", "writing", "labels changed")
    print_table(title, columns[: len(rows[0])], rows)


def minilm(folder):
    """numstab calibrates on its built-in texts. Those that are measured are of another domain, in padded batches."""
    home = Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["onnx/model.onnx", "*.json", "*.txt"]))
    original, tokenizer = home / "onnx/model.onnx", transformers.AutoTokenizer.from_pretrained(home)
    texts = [" ".join(topic.split()[10:35]) for topic in list(pydoc_data.topics.topics.values())[:64]]
    batches = [dict(tokenizer(texts[start::4], padding=True, return_tensors="np")) for start in range(4)]
    outputs = [f"/encoder/layer.{layer}/output/dense/MatMul" for layer in range(6)]

    def dynamic(**options):
        return lambda path: quantization.quantize_dynamic(original, path, **options)

    by_channel = {"per_channel": True, "weight_type": QuantType.QUInt8}
    ways = {
        "quantize_dynamic": dynamic(),
        "the same, by channel in uint8": dynamic(**by_channel),
        "that, without six nodes": dynamic(**by_channel, nodes_to_exclude=outputs),
        "convert, int8:channel": lambda path: ns.convert(original, path, "int8:channel"),
        "quantize, 25 MB (target: 28 dB)": lambda path: ns.quantize(original, path, size="25MB"),
        "26 MB and 0.6 of the time (20 dB, 0.75)": lambda path: ns.quantize(original, path, size="26MB", max_time=0.6),
        "quantize, int8:channel": lambda path: ns.quantize(original, path, "int8:channel"),
        "quantize, int4:group32": lambda path: ns.quantize(original, path, "int4:group32"),
    }
    compare("MiniLM", original, ways, batches, folder)


def crops(pictures, count, processor, seed):
    random = np.random.default_rng(seed)
    batches = []
    for number in range(count):
        picture = pictures[number % len(pictures)]
        side = int(min(picture.size) * random.uniform(0.4, 1))
        left, top = (random.integers(length - side + 1) for length in picture.size)
        batches.append(dict(processor(picture.crop((left, top, left + side, top + side)), return_tensors="np")))
    return batches


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self.left = iter(batches)

    def get_next(self):
        return next(self.left, None)


def resnet(folder, pictures):
    """Every second picture gives the crops to calibrate on, and the others those to measure."""
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    processor = transformers.AutoImageProcessor.from_pretrained("microsoft/resnet-50")
    original, names = folder / "resnet.onnx", {"input_names": ["pixel_values"], "output_names": ["logits"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), original, dynamo=False, opset_version=17, **names)
    given = crops(pictures[::2], CALIBRATED_CROPS, processor, seed=0)

    def static(**options):
        return lambda path: quantization.quantize_static(original, path, Reader(given), per_channel=True, **options)

    def in_105_percent(**options):
        first = folder / "ResNet-50-0.onnx"
        return lambda path: ns.quantize(original, path, size=1.05 * first.stat().st_size, inputs=given, **options)

    unsigned = {"activation_type": QuantType.QUInt8}
    ways = {
        "quantize_static, by channel": static(**unsigned),
        "the same, with 7-bit weights": static(**unsigned, reduce_range=True),
        "the same, by percentile": static(**unsigned, calibrate_method=CalibrationMethod.Percentile),
        "quantize, int8:channel": lambda path: ns.quantize(original, path, "int8:channel", inputs=given),
        "quantize, 105% of the first's bytes": in_105_percent(),
        "the same, in 0.6 of the time": in_105_percent(max_time=0.6),
    }
    compare("ResNet-50", original, ways, crops(pictures[1::2], HELD_OUT_CROPS, processor, seed=1), folder, True)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    own = [Image.open(file).convert("RGB") for name in sys.argv[1:] for file in sorted(Path(name).iterdir())]
    with TemporaryDirectory() as scratch:
        minilm(Path(scratch))
        resnet(Path(scratch), own or [picture.convert("RGB") for _, picture in drawings()])
