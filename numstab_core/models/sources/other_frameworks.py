"""Tells the owner of a JAX or Keras model how to get a verdict on it."""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from numstab_core.backends.torch.copying import variables_of
from numstab_core.base.errors import NumstabError

_JAX, _KERAS = "JAX", "Keras or TensorFlow"
_FRAMEWORK_OF_PACKAGE = {
    **dict.fromkeys(("jax", "jaxlib", "flax", "haiku", "equinox"), _JAX),
    **dict.fromkeys(("keras", "tf_keras", "tensorflow"), _KERAS),
}
_FRAMEWORK_OF_SUFFIX = {".msgpack": _JAX, ".keras": _KERAS, ".h5": _KERAS}
_TO_ONNX = {_JAX: "jax2onnx", _KERAS: '`model.export("model.onnx", format="onnx")` or tf2onnx'}


def check_is_of_no_other_framework(model: Any) -> None:
    """Raise NumstabError for a model, or a function, of JAX or Keras. Keras on torch makes modules, and those pass."""
    if isinstance(model, nn.Module):
        return
    for value in (getattr(model, "__self__", model), *variables_of(model).values()):
        if isinstance(value, nn.Module):
            continue
        packages = (
            [value.__name__] if isinstance(value, ModuleType) else [kind.__module__ for kind in type(value).__mro__]
        )
        for package in packages:
            _refuse(_FRAMEWORK_OF_PACKAGE.get(package.partition(".")[0]), "This is")


def check_is_no_other_frameworks_file(places: Sequence[Path | str]) -> None:
    """Raise NumstabError if the only place is a file of JAX or Keras."""
    if len(places) == 1 and isinstance(places[0], Path):
        _refuse(_FRAMEWORK_OF_SUFFIX.get(places[0].suffix.lower()), f"{places[0].name} holds")


def _refuse(framework: str | None, subject: str) -> None:
    if framework:
        raise NumstabError(
            f"{subject} a {framework} model, and numstab runs only torch and ONNX. Convert it to ONNX, with "
            f"{_TO_ONNX[framework]}, and give that file. Or run it yourself in both types, save its activations with "
            "`np.savez`, and give the two dumps to `numstab compare`."
        )
