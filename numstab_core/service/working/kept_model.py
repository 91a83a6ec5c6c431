"""The model that this worker opened last, so that the next job on it need neither load it nor run its reference."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.workload import Batch
from numstab_core.models.inputs.hold_out import fingerprint
from numstab_core.models.sources.loaded_model import LoadedModel

_MOST_SETS_OF_INPUTS = 8


@dataclass
class KeptModel:
    """One model, with each set of inputs that it was opened with.

    A graph is not kept: it is quick to open, and it notes which of its branches have run. Nor is a model with an
    adapter, whose base may change unseen.
    """

    _files: Hashable = None
    _by_inputs: dict[Hashable, LoadedModel] = field(default_factory=dict)

    def opened(
        self, files: Hashable, inputs: Hashable, run_options: RunOptions, open_anew: Callable[[], LoadedModel]
    ) -> LoadedModel:
        """The model for these versions of its `files` and these `inputs`. Raises NumstabError if the work won't fit."""
        if files != self._files or len(self._by_inputs) == _MOST_SETS_OF_INPUTS:
            self._files, self._by_inputs = files, {}
        if inputs not in self._by_inputs:
            model = open_anew()
            if not isinstance(model.executable, TorchModel) or hasattr(model.module, "peft_config"):
                return model
            self._by_inputs[inputs] = self._sharing_outputs(model)
            self._by_inputs[inputs].executable.keep_outputs()
        model = self._by_inputs[inputs]
        model.torch_model.forecast(model.batches, run_options)
        for_this_job = model.torch_model.with_options(RunOptions())  # so that its converted weights end with the job
        return replace(model, executable=for_this_job)

    def _sharing_outputs(self, model: LoadedModel) -> LoadedModel:
        """A transformers model is the same whatever its inputs, so any batch that has run before need not again."""
        earlier = list(self._by_inputs.values())
        if not (earlier and model.origin):
            return model
        known = {_identity(batch): batch for other in earlier for batch in other.batches}
        batches = tuple(known.pop(_identity(batch), batch) for batch in model.batches)
        return replace(model, executable=earlier[0].executable, batches=batches)


def _identity(batch: Batch) -> Hashable:
    return tuple(batch.kwargs), fingerprint(batch)
