"""A second device whose tensors have values, and which refuses what CUDA refuses: to mix them with a CPU's.

Its kernels are the CPU's. torch cannot forget a device, so `plug_in` is for a process of its own.
"""

import weakref
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from numstab_core.backends.torch.private import tree_map
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.numerics import arrays

ATEN = torch.ops.aten
NAME = "simulated"
TAKE_CPU_TENSORS = (ATEN.copy_, ATEN._to_copy, ATEN._has_compatible_shallow_copy_type)
TAKE_CPU_INDICES = (ATEN.index, ATEN.index_put, ATEN.index_put_, ATEN._index_put_impl_)
LIBRARY, LIBRARY_OF_ATEN = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_COUNTED = set()  # the ids of the storages on the device


class Memory:
    """The bytes on the device."""

    now = peak = 0

    @classmethod
    def add(cls, storage):
        if id(storage) not in _COUNTED:
            _COUNTED.add(id(storage))
            cls.now += storage.nbytes()
            cls.peak = max(cls.peak, cls.now)
            weakref.finalize(storage, cls._free, id(storage), storage.nbytes())

    @classmethod
    def take_peak(cls):
        peak, cls.peak = cls.peak, cls.now
        return peak

    @classmethod
    def _free(cls, identity, size):
        _COUNTED.discard(identity)
        cls.now -= size


class OnDevice(Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, values.shape, **layout, dtype=values.dtype, device=f"{NAME}:0")
        tensor.on_host = values
        Memory.add(values.untyped_storage())
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind is not cls for kind in types):
            return NotImplemented
        result = run(op, *args, **kwargs)
        return return_and_correct_aliasing(op, args, kwargs, result) if op._schema.is_mutable else result

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, value):
        Tensor.data.__set__(self, value)
        self.on_host = value.on_host

    def untyped_storage(self):
        return self.on_host.untyped_storage()

    def tolist(self):
        return self.on_host.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"can't convert {NAME}:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.on_host.numpy(force=True).copy()

    def __repr__(self):
        return f"OnDevice({self.on_host})"


def run(op, *args, **kwargs):
    operands = (args[:1], args[2:]) if op.overloadpacket in TAKE_CPU_INDICES else (args, kwargs)
    is_mixed = any(x.is_cpu and x.dim() for x in tensors_in(operands))
    if is_mixed and op.overloadpacket not in TAKE_CPU_TENSORS:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME}:0 and cpu")
    leaves_the_device = kwargs.get("device") == torch.device("cpu") or (op is ATEN.copy_.default and args[0].is_cpu)
    if kwargs.get("device"):
        kwargs["device"] = torch.device("cpu")
    args, kwargs = tree_map(lambda x: x.on_host if isinstance(x, OnDevice) else x, (args, kwargs))
    is_histogram = op is ATEN.histc.default  # which a CPU has for floats alone
    result = op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype) if is_histogram else op(*args, **kwargs)
    return result if leaves_the_device else tree_map(lambda x: OnDevice(x) if isinstance(x, Tensor) else x, result)


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def plug_in():
    _setup_privateuseone_for_python_backend(NAME, Backend())
    LIBRARY.fallback(run, "PrivateUse1")
    for op in (ATEN.empty_strided.default, ATEN.empty.memory_format, ATEN.copy_.default):  # as torch.tensor needs
        LIBRARY_OF_ATEN.impl(op, partial(run, op), "PrivateUse1")
    torch.autograd.set_multithreading_enabled(False)
    is_wrapper = arrays.is_wrapper
    arrays.is_wrapper = lambda tensor: not isinstance(tensor, OnDevice) and is_wrapper(tensor)  # a GPU's are plain
    return torch.device(NAME, 0)
