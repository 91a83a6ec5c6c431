"""Keeps, on disk, a sample of the rows that each of a graph's matrices is multiplied by."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.backends.onnx.graph import Node
from numstab_core.backends.onnx.quantised.layers import GraphLayer
from numstab_core.backends.onnx.running.interpreter import NodeStep

_ENOUGH_ROWS = 8192  # for one layer, over all batches


class StoredRows(NamedTuple):
    file: Path
    length: int

    def read(self) -> Tensor:
        return torch.from_numpy(np.fromfile(self.file, np.float32)).view(self.length, -1)


class LayerInputs:
    """Is shown each step of some batches. A row is a token, or for a convolution the patch under its kernel."""

    def __init__(self, folder: Path, layers: Iterable[GraphLayer], batch_count: int) -> None:
        sampled = [layer for layer in layers if layer.is_linear or _is_one_product(layer)]
        self._files = {layer: folder / f"inputs-{index}" for index, layer in enumerate(sampled)}
        self._layers = {node: layer for layer in sampled for node in layer.nodes}
        self._rows_at_once = math.ceil(_ENOUGH_ROWS / batch_count)
        self._row_counts = Counter[GraphLayer]()
        self._random = np.random.default_rng(0)

    def __call__(self, step: NodeStep) -> None:
        layer = self._layers.get(step.node)
        if layer is None or not step.operands[0].size or self._row_counts[layer] >= 2 * _ENOUGH_ROWS:  # as in a loop
            return
        values = step.operands[0]
        if layer.is_linear:
            by_position = values.reshape(-1, values.shape[-1])
        else:
            by_position = _patches(values, step.node, layer.weight.shape[2:])
        positions = by_position.shape[: by_position.ndim - layer.weight.ndim + 1]
        count = math.prod(positions)
        chosen = self._random.choice(count, min(count, self._rows_at_once), replace=False)
        self._row_counts[layer] += len(chosen)
        with self._files[layer].open("ab") as file:
            np.nan_to_num(by_position[np.unravel_index(chosen, positions)], posinf=0, neginf=0).tofile(file)

    def of(self, layer: GraphLayer) -> StoredRows | None:
        """Where the layer's rows lie. None if it has none."""
        return StoredRows(self._files[layer], self._row_counts[layer]) if self._row_counts[layer] else None


def _is_one_product(layer: GraphLayer) -> bool:
    """Whether it is a convolution in which every output channel sees the same patch."""
    return layer.op == "Conv" and all(node.attribute("group", 1) == 1 for node in layer.nodes)


def _patches(values: NDArray[Any], node: Node, kernel: tuple[int, ...]) -> NDArray[Any]:
    """A view with the axes of the examples and the pixels, and then those of the weight after its first."""
    dilations = node.attribute("dilations", [1] * len(kernel))
    reaches = [(side - 1) * dilation for side, dilation in zip(kernel, dilations, strict=True)]
    padded = np.pad(values, [(0, 0), (0, 0), *((reach // 2, reach - reach // 2) for reach in reaches)])
    windows = sliding_window_view(padded, [reach + 1 for reach in reaches], tuple(range(2, values.ndim)))
    taps = windows[tuple(slice(None, None, step) for step in (*[1] * values.ndim, *dilations))]
    return np.moveaxis(taps, 1, values.ndim - 1)
