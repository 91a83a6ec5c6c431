"""Input past each stated limit is refused by a process that may use little memory and processor time."""

import json
import struct
import subprocess
import sys
import zipfile
from functools import reduce

import pytest
import torch

CAPPED = """
import json, resource, sys
from tests.cli.driving import numstab
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
for line in sys.stdin:
    result = numstab(*json.loads(line))
    print(json.dumps([result.exit_code, result.stderr]), flush=True)
"""


def sparse(head, size):
    def write(path):
        with path.open("wb") as file:
            file.write(head)
            file.truncate(size)

    return write


def holding(make):
    return lambda path: path.write_bytes(make())


def safetensors_of(count, shape):
    entry = json.dumps({"dtype": "F32", "shape": shape, "data_offsets": [0, 0]})
    header = "{" + ",".join(f'"{index}":{entry}' for index in range(count)) + "}"
    return holding(lambda: struct.pack("<Q", len(header)) + header.encode())


def zipped(name, size, claimed=None):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(name, bytes(size))
            archive.infolist()[0].file_size = claimed or size

    return write


FILES = {
    "header.safetensors": (sparse(struct.pack("<Q", 10**8 + 1) + b"{", 2 * 10**8), "100,000,000"),
    "m.safetensors.index.json": (sparse(b"{", 10**8 + 1), "100,000,000"),
    "pickle.pt": (zipped("m/data.pkl", 10**8 + 1), "100,000,000"),
    "legacy.pt": (lambda path: torch.save(["x" * 10**8], path, _use_new_zipfile_serialization=False), "100,000,000"),
    "header.npy": (sparse(b"\x93NUMPY\x01\x00" + struct.pack("<H", 10_001), 20_000), "10,000"),
    "large.onnx": (sparse(b"\x08", 2**31 + 1), "2,147,483,648"),
    "outputs.json": (sparse(b'{"lst": [', 2**31 + 1), "2,147,483,648"),
    "large.csv": (sparse(b"1,2", 128_000_001), "128,000,000"),
    "cells.csv": (holding(lambda: b"1\n" * 5_000_001), "5,000,000"),
    "many.safetensors": (lambda path: safetensors_of(1_000_001, [0])(path), "1,000,000"),
    "many.gguf": (holding(lambda: b"GGUF" + struct.pack("<IQQ", 3, 1_000_001, 0)), "1,000,000"),
    "axes.safetensors": (safetensors_of(1, [0] * 65), "64"),
    "deep.pt": (lambda path: torch.save(reduce(lambda inner, _: [inner], range(101), torch.ones(1)), path), "100"),
    "views.pt": (lambda path: torch.save(torch.ones(1).expand(2**30 + 2**20), path), "past the limit"),
    "bomb.npz": (zipped("x.npy", 100, claimed=64 * 2**30 + 1), "would unpack"),
}
EXPRESSIONS = {
    "length": ("x" + " + x" * 250, "normal(2)", "1,000"),
    "depth": ("-" * 41 + "x", "normal(2)", "40"),
    "input": ("x", "normal(4194305)", "4,194,304"),
    "elements": ("x[:, None] + x", "normal(100000)", "16,777,216"),
    "multiplications": ("x @ x", "normal(2048,2048)", "limit"),
}


@pytest.fixture(scope="module")
def refusal(request):
    command, pipes = [sys.executable, "-c", CAPPED], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, cwd=request.config.rootpath) as process:

        def message(*arguments):
            print(json.dumps(arguments), file=process.stdin, flush=True)
            status, text = json.loads(process.stdout.readline())
            assert status == 2
            return text

        yield message


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit(name, refusal, tmp_path):
    write, cause = FILES[name]
    write(tmp_path / name)
    message = refusal("scan", str(tmp_path / name))
    assert name in message
    assert cause in message


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_past_a_limit(name, refusal):
    expression, values, cause = EXPRESSIONS[name]
    assert cause in refusal("gradcheck", "--input", f"x={values}", "--", expression)
