"""The load recipe, which goes through transformers' own loader."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from numstab_core.base.errors import NumstabError


def is_pretrained(model: nn.Module) -> bool:
    return hasattr(model, "from_pretrained") and hasattr(model, "config")


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' warnings and progress bars."""
    from transformers.utils import logging  # it is slow to import

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def reloaded(model: Any, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """The model's weights as they are now, through the same loader that would read them from disk."""
    if not is_pretrained(model):
        raise NumstabError("The load recipe is from_pretrained(dtype=...), so it needs a Hugging Face model.")
    config = copy.deepcopy(model.config)
    adapters, weights = getattr(model, "peft_config", {}), model.state_dict()
    with quietly():
        loaded: Any = type(model).from_pretrained(
            None,
            config=config,
            state_dict={name.replace(".base_layer.", "."): weight for name, weight in weights.items()},
            dtype=dtype,
            attn_implementation=config._attn_implementation,
        )
        for name, settings in adapters.items():
            loaded.load_adapter(None, name, settings, model.get_adapter_state_dict(name))
    result: nn.Module = loaded.to(device).train(model.training)
    return result
