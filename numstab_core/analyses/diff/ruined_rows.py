"""Finds damage in the rows of a candidate's embeddings and experts, most of which no input of a diff reaches."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.torch.layers.layer_discovery import layers_of
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.phrases import counted
from numstab_core.engine.quantising.quantised_layers import LayerKind
from numstab_core.files.tensor import Tensor
from numstab_core.models.sources.candidate_models import CandidateModel
from numstab_core.models.sources.hugging_face.originals import originals_of
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.rounding import widen
from numstab_core.rules.ports import OtherPart

_VALUES_AT_ONCE = 1 << 22
_RUINED = 0.9  # of a row's energy. A row of zeros is off by all of it, and two bits lose about a fifth.
_NEGLIGIBLE = 0.01  # of the median row's energy. Tokens that were never trained have less.


def ruined_rows(reference: LoadedModel, candidate: CandidateModel) -> Iterator[OtherPart]:
    """Yield a difference for each such table in which some rows are ruined, while most are the reference's."""
    if not isinstance(reference.executable, TorchModel):
        return
    originals = originals_of(reference.module)
    for name, table in _tables_of(candidate).items():
        original = originals.get(name)
        if original is None or original.shape[1:] != table.shape[1:]:
            continue
        energies, errors = _by_row(original, table)
        is_ruined = ~(errors < _RUINED * energies) & ((energies > _NEGLIGIBLE * np.median(energies)) | np.isnan(errors))
        rows = np.flatnonzero(is_ruined & np.isfinite(energies))
        if 0 < len(rows) < len(energies) / 2:  # otherwise any input shows it
            how = f"it has {counted(len(rows), 'row')} of NaN, zeros or other values, the first being row {rows[0]:,}"
            yield OtherPart(name, how, was_run=False)


def _tables_of(candidate: CandidateModel) -> dict[str, Tensor]:
    if candidate.gguf:
        return dict(candidate.gguf.tables)
    if not isinstance(candidate.executable, TorchModel):
        return {}
    tensors = originals_of(candidate.executable.module)
    embeddings = (layer.weight for layer in layers_of(candidate.executable.module) if layer.part is LayerKind.EMBEDDING)
    return {name: tensors[name] for name in embeddings if name in tensors}


def _by_row(original: Tensor, table: Tensor) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The energy of each of the original's rows that both have, and that of its error."""
    width, size = table.shape[-1], min(original.size, table.size)
    step = max(_VALUES_AT_ONCE // width, 1) * width
    energies, errors = [], []
    for start in range(0, size, step):
        expected, given = (
            widen(side.read(start, min(start + step, size))).reshape(-1, width) for side in (original, table)
        )
        with np.errstate(all="ignore"):
            energies.append(np.square(expected).sum(1))
            errors.append(np.square(given - expected).sum(1))
    return np.concatenate(energies), np.concatenate(errors)
