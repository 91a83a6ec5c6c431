import numpy as np
import torch

from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions


def read(source):
    """A source's tensors as float64 arrays, and the reasons for what was skipped."""
    (checkpoint,) = open_source(source, ReadOptions()).checkpoints
    tensors = {n: t.read(0, t.size).astype(np.float64).reshape(t.shape) for n, t in checkpoint.tensors.items()}
    return tensors, {skipped.name: skipped.reason for skipped in checkpoint.skipped}


def assert_holds(source, expected):
    tensors, _ = read(source)
    assert set(tensors) == set(expected)
    for name, values in expected.items():
        wanted = values.detach().double().numpy() if torch.is_tensor(values) else values.astype(np.float64)
        np.testing.assert_array_equal(tensors[name], wanted, strict=True)


def assert_any_range_reads(source, name, expected):
    tensor = open_source(source, ReadOptions()).tensor(name, None)
    for start, stop in np.sort(np.random.default_rng(0).choice(expected.size + 1, (20, 2), replace=False)).tolist():
        np.testing.assert_array_equal(tensor.read(start, stop), expected.ravel()[start:stop], strict=True)


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


EVERY_TYPE = {
    name: sample(3, 5).to(getattr(torch, name))
    for name in ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz")
}
