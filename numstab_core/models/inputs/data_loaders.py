"""Takes a model's inputs from a DataLoader, whose items often hold labels too."""

import inspect
from itertools import islice
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.phrases import listed
from numstab_core.results.skipped import Skipped

MOST_BATCHES = 64  # all are held in memory, and a DataLoader may never end


def is_data_loader(inputs: Any) -> bool:
    return isinstance(inputs, DataLoader)


def first_items(loader: DataLoader[Any]) -> tuple[list[Any], str]:
    """The loader's first batches, each a tensor, a tuple or a dict, and a sentence on them for the evidence."""
    try:
        items = list(islice(loader, MOST_BATCHES + 1))
    except Exception as error:  # the dataset's own code may raise anything
        raise NumstabError(f"The DataLoader fails: {one_line(error)}") from error
    if not items or next(tensors_in(items[0]), None) is None:
        raise NumstabError("The DataLoader gives no tensors. Have it give batches as the model takes them.")
    note = "The inputs are all the batches of a DataLoader."
    if len(items) > MOST_BATCHES:
        note = (
            f"The inputs are only the first {MOST_BATCHES} batches of a DataLoader. To run more, give a list of them."
        )
    return [tuple(item) if isinstance(item, list) else item for item in items[:MOST_BATCHES]], note


def taken_by(model: nn.Module, batch: Batch) -> Batch:
    """The part of a loader's batch that is the model's input.

    Of a tuple, that is one item for each argument without a default, so a label is never taken for a mask. Of a dict,
    it is the keys that name arguments.
    """
    parameters = inspect.signature(model.forward).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if not batch.kwargs:
        required = sum(parameter.default is parameter.empty for parameter in named)
        return Batch(batch.args[: max(required, 1)], {})
    names = [parameter.name for parameter in named]
    known = {name: value for name, value in batch.kwargs.items() if name in names or not names}
    if known:
        return Batch((), known)
    raise NumstabError(
        f"The DataLoader gives {listed(map(str, batch.kwargs))}, but the model's arguments are {listed(names)}. "
        "Give a list of batches as the model takes them."
    )


def doubtful_items(model: nn.Module, given: Batch, taken: Batch) -> tuple[Skipped, ...]:
    """The first item of a tuple that was left out, if the model has an optional argument that it could be meant for."""
    parameters = inspect.signature(model.forward).parameters.values()
    by_position = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    position = len(taken.args)
    if position >= min(len(given.args), len(by_position)):
        return ()
    reason = (
        f"it may be a label or the argument {by_position[position]}, and was left out. Have the loader give dicts by "
        "the arguments' names, or give a list of batches"
    )
    return (Skipped(f"Item {position + 1} of the DataLoader's batches", reason, unread=1),)
