"""Loads a written folder as its user will, and runs it."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from compressed_tensors.compressors import decompress_module
from compressed_tensors.logger import logger
from compressed_tensors.quantization import QuantizationStatus
from compressed_tensors.utils import get_direct_state_dict, replace_direct_state_dict
from torch import nn

from numstab_core.backends.torch.memory import COPIED_BYTES, CPU
from numstab_core.backends.torch.precision.applying import batches_applied
from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.backends.torch.structure import repeated_blocks
from numstab_core.backends.torch.torch_model import TorchModel, generate_under, run_watching_peaks
from numstab_core.backends.torch.workload import Batch, Workload
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.engine.executable import Execution, Generate, Raised, Tokens
from numstab_core.engine.precision import Precision
from numstab_core.exporters.compressed_tensors.checkpoint_layout import CheckpointLayout
from numstab_core.models.sources import configs


class NotLoadableError(NumstabError):
    """transformers cannot load or run a model in the layout of compressed-tensors."""


@contextmanager
def _loading() -> Iterator[None]:
    logger.disable("compressed_tensors")
    try:
        with transformers_silenced(), redirect_stderr(io.StringIO()):  # the library's own progress bars
            yield
    except NumstabError:
        raise
    except Exception as error:
        raise NotLoadableError(f"transformers cannot run this model quantised: {one_line(error)}") from error
    finally:
        logger.enable("compressed_tensors")


def loaded(folder: Path, contents: CheckpointLayout) -> Any:
    """Load a written folder with from_pretrained, which takes only the weights from it. The settings are screened."""
    with _loading():
        config = configs.read_config(folder, folder.name, is_quantised=True)
        generation_config = getattr(contents.model, "generation_config", None)
        model, report = type(contents.model).from_pretrained(
            folder, config=config, generation_config=generation_config, output_loading_info=True
        )
    if wrong := sorted({*report["unexpected_keys"], *report["missing_keys"]} - contents.origin.missing):
        raise NotLoadableError(f"transformers cannot load this model quantised: it fails at {wrong[0]}.")
    is_large = sum(weight.numel() for weight in contents.model.parameters()) * model.dtype.itemsize > COPIED_BYTES / 2
    if is_large and not contents.unpacks_as_it_loads:
        _unpack_by_block(model)
    return model


@dataclass(frozen=True)
class LoadedFolder:
    """A written folder as an Executable. transformers rounds its layers, and its matmuls are summed as on a GPU."""

    module: Any
    precision: Precision  # of the original, which the folder stands for
    traceable: TorchModel  # the original

    def run(self, batches: Sequence[Batch]) -> Iterator[Execution]:
        arithmetic = replace(self.precision, layers={})
        for batch in batches:
            with _loading():
                execution = run_watching_peaks(self._workload([batch]), arithmetic, CPU)
            if execution.raised:
                raise NotLoadableError(f"transformers cannot run this model quantised: {execution.raised.text}")
            yield execution

    def generate(self, batches: Sequence[Batch], generate: Generate) -> list[Tokens] | Raised:
        with _loading():
            return generate_under(self._workload(batches), replace(self.precision, layers={}), generate, CPU)

    def _workload(self, batches: Sequence[Batch]) -> Workload:
        return Workload(self.module, batches_applied(batches, self.precision, CPU))


def _unpack_by_block(model: Any) -> None:
    """The library would unpack all layers at the first call. Here a block is unpacked only while it runs."""
    model.hf_quantizer.compressor.remove_decompression_hook(model)
    packed: dict[nn.Module, Any] = {}

    def unpack(outer: nn.Module, *_: Any) -> None:
        for module in outer.modules():
            if getattr(module, "quantization_status", None) == QuantizationStatus.COMPRESSED:
                packed[module] = get_direct_state_dict(module)
                decompress_module(module)

    def pack(*_: Any) -> None:
        while packed:
            module, tensors = packed.popitem()
            replace_direct_state_dict(module, tensors)
            module.quantization_status = QuantizationStatus.COMPRESSED

    blocks = repeated_blocks(model)
    in_blocks = {module for block in blocks for module in block.modules()}
    for module in model.modules():
        if module not in in_blocks and isinstance(module, nn.Linear):
            unpack(module)
    packed.clear()
    for block in blocks:
        block.register_forward_pre_hook(unpack)
        block.register_forward_hook(pack)
