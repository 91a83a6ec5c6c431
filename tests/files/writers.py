"""Small files of each kind, from that ecosystem's own writer. Each holds `WEIGHT` and `BIAS`."""

import gzip
import io
import pickle
import tarfile
import warnings

import gguf
import h5py
import numpy as np
import onnx
import pandas as pd
import torch
import torch.distributed.checkpoint as distributed
from safetensors.numpy import save, save_file

from tests.files.reading import sample

WEIGHT, BIAS = sample(3, 32).numpy(), sample(3).half().numpy()
ARRAYS = {"fc.weight": WEIGHT, "fc.bias": BIAS}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(32, 3)
        self.fc.weight, self.fc.bias = (torch.nn.Parameter(torch.tensor(x)) for x in (WEIGHT, BIAS))

    def forward(self, x):
        return x @ self.fc.weight.T + self.fc.bias


def gguf_file(path, tensors=ARRAYS, raw_type=None):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "bc"])
    writer.add_token_scores([1.0, 2.0])
    for name, values in tensors.items():
        writer.add_tensor(name, values, raw_dtype=raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def onnx_file(path, nodes=(), **options):
    initializers = [onnx.numpy_helper.from_array(values, name) for name, values in ARRAYS.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [], [], initializers)), path, **options)


def hdf5_file(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("fc/weight", data=WEIGHT.astype(">f4"), chunks=(2, 5), compression="gzip")
        file["fc/bias"] = BIAS.astype(">f2")


def flax_file(path):
    from flax import serialization

    path.write_bytes(serialization.to_bytes({"fc": {"weight": WEIGHT, "bias": BIAS}, "step": 7, "note": "text"}))


def polygraphy_file(path, runners=("trt",), iterations=1):
    from polygraphy.comparator import RunResults

    results = RunResults()
    for runner in runners:
        results.add([{"fc.weight": WEIGHT, "fc.bias": torch.tensor(BIAS)}] * iterations, runner_name=runner)
    results.save(str(path))


def distributed_folder(metadata):
    with warnings.catch_warnings(action="ignore"):
        distributed.save({"fc": Model().fc.state_dict(), "step": 3}, checkpoint_id=metadata.parent)


def torchscript_file(path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(Model(), torch.ones(1, 32)), path)


def gzip_file(path):
    path.write_bytes(gzip.compress(save(ARRAYS)))


def tar_file(path):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        member = tarfile.TarInfo("./model.safetensors")
        member.size = len(content := save(ARRAYS))
        archive.addfile(member, io.BytesIO(content))


# Files with other names or values in them, or with padding that may be cut without loss.
OTHER_WRITERS = {
    "m.npy": lambda path: np.save(path, WEIGHT),
    "dict.npy": lambda path: np.save(path, ARRAYS),
    "m.pkl": lambda path: path.write_bytes(pickle.dumps(ARRAYS)),
    "m.safetensors.gz": gzip_file,
    "m.nemo": tar_file,
    "m.parquet": lambda path: pd.DataFrame({"a": WEIGHT[0], "b": list(WEIGHT.T)}).to_parquet(path),
    "m.feather": lambda path: pd.DataFrame({"a": WEIGHT[0], "b": list(WEIGHT.T)}).to_feather(path),
    "printed.txt": lambda path: path.write_text(repr(torch.tensor(WEIGHT[:, :4]))),
}

WRITERS = {
    "m.safetensors": lambda path: save_file(ARRAYS, path),
    "m.pt": lambda path: torch.save({"fc.weight": torch.tensor(WEIGHT), "fc.bias": BIAS}, path),
    "old.pth": lambda path: torch.save(Model().state_dict(), path, _use_new_zipfile_serialization=False),
    "m.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "m.gguf": gguf_file,
    "m.onnx": onnx_file,
    "m.h5": hdf5_file,
    "m.msgpack": flax_file,
    "outputs.json": polygraphy_file,
    ".metadata": distributed_folder,
    "script.pt": torchscript_file,
    "m.pt2": lambda path: torch.export.save(torch.export.export(Model(), (torch.ones(1, 32),)), path),
}
