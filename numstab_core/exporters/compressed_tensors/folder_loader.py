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

from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.memory import COPIED_BYTES
from numstab_core.backends.torch.precision.applying import batches_under_precision
from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.backends.torch.structure import repeated_blocks
from numstab_core.backends.torch.torch_model import TorchModel, generate_under, run_watching_peaks
from numstab_core.backends.torch.workload import Batch, Workload
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.engine.executable import Execution, Generate, Raised, Tokens
from numstab_core.engine.precision import Precision
from numstab_core.exporters.compressed_tensors.checkpoint_layout import CheckpointLayout
from numstab_core.models.sources.hugging_face import configs


class NotLoadableError(NumstabError):
    """transformers cannot load or run a model in the layout of compressed-tensors."""


@contextmanager
def _inside_transformers() -> Iterator[None]:
    """Keep the libraries quiet, and report whatever they raise as a NotLoadableError."""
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


def load_folder(folder: Path, layout: CheckpointLayout) -> Any:
    """Load a written folder with from_pretrained. Raises NotLoadableError if a tensor is missing or left over.

    from_pretrained takes only the weights from the folder. The config is read here, where its settings are screened.
    """
    with _inside_transformers():
        config = configs.read_config(folder, folder.name, is_quantised=True)
        generation_config = getattr(layout.model, "generation_config", None)
        model, report = type(layout.model).from_pretrained(
            folder, config=config, generation_config=generation_config, output_loading_info=True
        )
    mismatched = sorted({*report["unexpected_keys"], *report["missing_keys"]} - layout.origin.missing)
    if mismatched:
        raise NotLoadableError(f"transformers cannot load this model quantised: it fails at {mismatched[0]}.")
    unpacked_bytes = sum(weight.numel() for weight in layout.model.parameters()) * model.dtype.itemsize
    is_large = unpacked_bytes > COPIED_BYTES / 2
    if is_large and not layout.unpacks_as_it_loads:
        _unpack_by_block(model)
    return model


@dataclass(frozen=True)
class LoadedFolder:
    """A written folder as an Executable. transformers rounds its layers, and its matmuls are summed as on a GPU."""

    module: Any
    precision: Precision  # of the original, which the folder stands for
    traceable: TorchModel  # the original

    def run(self, batches: Sequence[Batch]) -> Iterator[Execution]:
        for batch in batches:
            with _inside_transformers():
                execution = run_watching_peaks(self._workload([batch]), self._arithmetic, CPU)
            if execution.raised:
                raise NotLoadableError(f"transformers cannot run this model quantised: {execution.raised.text}")
            yield execution

    def generate(self, batches: Sequence[Batch], generate: Generate) -> list[Tokens] | Raised:
        with _inside_transformers():
            return generate_under(self._workload(batches), self._arithmetic, generate, CPU)

    @property
    def _arithmetic(self) -> Precision:
        """The precision without its layers' formats, which transformers applies."""
        return self.traceable.arithmetic_of(replace(self.precision, layers={}))

    def _workload(self, batches: Sequence[Batch]) -> Workload:
        return Workload(self.module, batches_under_precision(batches, self.precision, CPU))


def _unpack_by_block(model: Any) -> None:
    """Keep each block unpacked only while it runs. The library would unpack all layers at the first call."""
    model.hf_quantizer.compressor.remove_decompression_hook(model)
    packed: dict[nn.Module, Any] = {}

    def unpack(parent: nn.Module, *_: Any) -> None:
        for module in parent.modules():
            if getattr(module, "quantization_status", None) == QuantizationStatus.COMPRESSED:
                packed[module] = get_direct_state_dict(module)
                decompress_module(module)

    def repack(*_: Any) -> None:
        while packed:
            module, tensors = packed.popitem()
            replace_direct_state_dict(module, tensors)
            module.quantization_status = QuantizationStatus.COMPRESSED

    blocks = repeated_blocks(model)
    in_blocks = {module for block in blocks for module in block.modules()}
    for module in model.modules():
        if module not in in_blocks and isinstance(module, nn.Linear):
            unpack(module)
    packed.clear()  # so that the layers outside the blocks stay unpacked
    for block in blocks:
        block.register_forward_pre_hook(unpack)
        block.register_forward_hook(repack)
