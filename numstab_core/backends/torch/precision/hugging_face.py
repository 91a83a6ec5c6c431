"""The load recipe, which goes through transformers' own loader."""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from numstab_core.backends.torch.weights.lazy_tensors import in_memory
from numstab_core.base.errors import NumstabError

_ADAPTED = re.compile(r"\.(base_layer|original_module)\.")  # where PEFT moves a layer that it wraps


def is_pretrained(model: nn.Module) -> bool:
    """Whether it is a transformers model. This does not import transformers."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


@contextmanager
def transformers_silenced() -> Iterator[None]:
    """Hides transformers' warnings and progress bars for a while."""
    from transformers.utils import logging  # it is slow to import

    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def reloaded_in_dtype(model: Any, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """A copy of the model as `from_pretrained(dtype=...)` would load it, with the weights that it has now.

    Raises NumstabError if it is no transformers model, or no longer matches its config.
    """
    if not is_pretrained(model):
        raise NumstabError(
            "The load recipe calls from_pretrained(dtype=...), so it needs a Hugging Face model. Use the cast recipe."
        )
    config = copy.deepcopy(model.config)
    weights = model.state_dict()
    with transformers_silenced():
        loaded, report = type(model).from_pretrained(
            None,
            config=config,
            state_dict={_ADAPTED.sub(".", name): weight for name, weight in weights.items()},
            dtype=dtype,
            attn_implementation=config._attn_implementation,
            output_loading_info=True,
        )
        missing = sorted(report["missing_keys"])
        if missing:
            raise NumstabError(
                f"The load recipe builds the model anew from its config, but this one has been changed and has no "
                f"{missing[0]}. Use the cast recipe."
            )
        for adapter, settings in getattr(model, "peft_config", {}).items():
            loaded.add_adapter(copy.deepcopy(settings), adapter)
            for name, parameter in loaded.named_parameters():
                if adapter in name.split("."):
                    parameter.data = in_memory(weights[name]).to(parameter.dtype)
    result: nn.Module = loaded.to(device).train(model.training)
    return result
