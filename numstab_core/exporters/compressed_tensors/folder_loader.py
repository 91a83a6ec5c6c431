"""Loads a written folder as its user will, and measures it against the original."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

from compressed_tensors.compressors import decompress_module
from compressed_tensors.logger import logger
from compressed_tensors.quantization import QuantizationStatus
from compressed_tensors.utils import get_direct_state_dict, replace_direct_state_dict
from torch import nn

from numstab_core.backends.torch.memory import COPIED_BYTES, CPU, give_back_memory
from numstab_core.backends.torch.precision.applying import batches_applied
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.backends.torch.precision.hugging_face import quietly
from numstab_core.backends.torch.structure import repeated_blocks
from numstab_core.backends.torch.torch_model import TorchRunner
from numstab_core.backends.torch.workload import Workload, infer
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.engine.precision import Precision
from numstab_core.exporters.compressed_tensors.checkpoint_layout import CheckpointLayout
from numstab_core.models.sources import configs
from numstab_core.models.tasks.task import Task
from numstab_core.results.outcome import Outcome

NOTHING_WRITTEN = "Nothing was written, as "


@contextmanager
def _loading() -> Iterator[None]:
    logger.disable("compressed_tensors")
    try:
        with quietly(), redirect_stderr(io.StringIO()):  # the library's own progress bars
            yield
    except NumstabError:
        raise
    except Exception as error:
        raise NumstabError(
            f"{NOTHING_WRITTEN}transformers cannot run this model quantised: {one_line(error)}"
        ) from error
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
        raise NumstabError(f"{NOTHING_WRITTEN}transformers cannot load this model quantised: it fails at {wrong[0]}.")
    is_large = sum(weight.numel() for weight in contents.model.parameters()) * model.dtype.itemsize > COPIED_BYTES / 2
    if is_large and not contents.unpacks_as_it_loads:
        _unpack_by_block(model)
    return model


def outcome_of_folder(
    folder: Path, contents: CheckpointLayout, runner: TorchRunner, task: Task, rest: Precision
) -> Outcome:
    """`rest` is how it computes, so that its matmuls are summed as on a GPU."""
    give_back_memory()
    model, tallies = loaded(folder, contents), []
    for batch, reference in zip(runner.batches, runner.run_reference(), strict=True):
        with _loading():
            outputs = infer(Workload(model, batches_applied([batch], rest, CPU)), CPU, UnderPrecision(rest, CPU))
        tallies += task.scorer(reference.outputs, [batch]).tally(outputs)
    return task.outcome(tallies)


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
