"""The model that this worker opened last, so that the next job on it need neither load it nor run its reference."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.progress import Progress
from numstab_core.files.sources.file_versions import versions_of
from numstab_core.files.sources.loader_files import component_folders
from numstab_core.models.inputs.hold_out import fingerprint
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.sources.model_source import ModelSource, fetched

_MOST_SETS_OF_INPUTS = 8


@dataclass
class KeptModel:
    """One version of one model, with each set of inputs that it was opened with."""

    _version: Hashable = None
    _by_inputs: dict[Hashable, LoadedModel] = field(default_factory=dict)

    def opened(
        self, version: Hashable, inputs: Hashable, run_options: RunOptions, open_anew: Callable[[], LoadedModel]
    ) -> LoadedModel:
        """The model at this `version_of` its files, with these `inputs`. Raises NumstabError if the work won't fit."""
        if version != self._version or len(self._by_inputs) == _MOST_SETS_OF_INPUTS:
            self._version, self._by_inputs = version, {}
        if inputs not in self._by_inputs:
            model = open_anew()
            if not _can_be_kept(model):
                return model
            self._by_inputs[inputs] = self._sharing_outputs(model)
            self._by_inputs[inputs].executable.keep_outputs()
        model = self._by_inputs[inputs]
        model.torch_model.forecast(model.batches, run_options)
        for_this_job = model.torch_model.with_options(RunOptions())  # so that its converted weights end with the job
        return replace(model, executable=for_this_job)

    def _sharing_outputs(self, model: LoadedModel) -> LoadedModel:
        """A Hugging Face model is the same whatever its inputs, so a batch that has run before need not run again."""
        earlier = list(self._by_inputs.values())
        if not (earlier and model.origin):
            return model
        known = {_identity(batch): batch for other in earlier for batch in other.batches}
        batches = tuple(known.pop(_identity(batch), batch) for batch in model.batches)
        return replace(model, executable=earlier[0].executable, batches=batches)


def version_of(source: ModelSource, progress: Progress) -> Hashable:
    """A value that changes whenever the model at this source may have."""
    (place,) = source.places
    if isinstance(place, str):
        return place, source.label, fetched(place, "config", progress)  # that folder is named for the Hub's commit
    files = [place]
    if place.is_dir():  # all its files count, since an index may give its shards any names
        files = [path for folder in (place, *component_folders(place)) for path in folder.iterdir() if path.is_file()]
    return place, source.label, versions_of(sorted(files))


def _can_be_kept(model: LoadedModel) -> bool:
    """Whether it is a torch model whose weights all come from its own files.

    A graph is quick to open, and it notes which of its branches have run. An adapter's base may change unseen. A saved
    training step, which is given as data, brings weights of its own.
    """
    if not isinstance(model.executable, TorchModel):
        return False
    is_at_a_saved_step = model.input_options is None
    return not is_at_a_saved_step and not hasattr(model.module, "peft_config")


def _identity(batch: Batch) -> Hashable:
    return tuple(batch.kwargs), fingerprint(batch)
