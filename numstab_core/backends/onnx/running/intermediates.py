"""The values inside a fused node that a GPU's kernel may hold in the node's own type. No result shows their size."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.cast_plan import peak_of
from numstab_core.backends.onnx.graph import Node
from numstab_core.backends.onnx.running.kernels import Value
from numstab_core.engine.ops.op_records import Intermediate

_Measure = Callable[[Node, Sequence[Value]], Iterator[Intermediate]]

_DIVISION_BY_ZERO = Intermediate("inverse deviation", math.inf, is_in_every_kernel=False)
_MOST_OPERANDS = 8  # that are looked at
_QUERIES_AT_ONCE = 256  # so that a long input's scores fit in memory
# onnxruntime's own ops that hold nothing larger than their operands and results, or hold it to no effect.
_HOLD_NOTHING = frozenset(
    """ConvTransposeWithDynamicPads CropAndResize ExpandDims FusedConv FusedGemm FusedMatMul GatherBlockQuantized
    GatherND Gelu GridSample MatMulBnb4 MatMulIntegerToFloat MatMulNBits MaxpoolWithMask MRotaryEmbedding Pad QuickGelu
    Range RotaryEmbedding TransposeMatMul Trilu UnfoldTensor Unique""".split()
)


def intermediates_of(node: Node, operands: Sequence[Value]) -> tuple[Intermediate, ...]:
    """The peak of each such value, for a node that has run on these operands. Most nodes have none.

    One that is not finite is left out, since an operand is so too, and an earlier node is to blame.
    """
    measure = _MEASURES.get(node.op)
    if measure is None or not operands[0].size:
        return ()
    with np.errstate(all="ignore"):
        measured = measure(node, [*operands, *[None] * _MOST_OPERANDS])
        return tuple(value for value in measured if math.isfinite(value.peak) or value is _DIVISION_BY_ZERO)


def has_unknown_intermediates(node: Node) -> bool:
    """Whether it is one of onnxruntime's fused ops whose inside numstab cannot measure."""
    return node.proto.domain == "com.microsoft" and node.op not in _MEASURES and node.op not in _HOLD_NOTHING


def _sum_of(*terms: Value) -> NDArray[Any]:
    """The sum of the terms that are given."""
    return np.asarray(sum(term for term in terms if term is not None))


def _vanishing(node: Node, values: NDArray[Any], axes: Sequence[int]) -> Iterator[Intermediate]:
    """A norm divides by zero if its epsilon and some row's variance both underflow in fp16."""
    if not np.float16(node.attribute("epsilon", 1e-5)) and not np.float16(values.var(tuple(axes), np.float64).min()):
        yield _DIVISION_BY_ZERO


def _mean_square(node: Node, values: NDArray[Any], first_axis: int) -> Iterator[Intermediate]:
    """Kernels take the mean's square off afterwards. The optimiser gives them any norm that follows an Add."""
    axes = tuple(range(first_axis % values.ndim, values.ndim))
    yield Intermediate("variance", peak_of(np.square(values, dtype=np.float64).mean(axes)), is_in_every_kernel=False)
    yield from _vanishing(node, values, axes)


def _variance(node: Node, values: NDArray[Any], axes: Sequence[int]) -> Iterator[Intermediate]:
    yield Intermediate("variance", peak_of(values.var(tuple(axes), np.float64)), is_in_every_kernel=False)
    yield from _vanishing(node, values, axes)


def _layer_norm(node: Node, operands: Sequence[Value]) -> Iterator[Intermediate]:
    return _mean_square(node, operands[0], node.attribute("axis", -1))


def _norm_of_sum(node: Node, total: NDArray[Any]) -> Iterator[Intermediate]:
    yield Intermediate("sum", peak_of(total), is_in_every_kernel=True)
    yield from _mean_square(node, total, first_axis=-1)


def _skip_norm(node: Node, operands: Sequence[Value]) -> Iterator[Intermediate]:
    bias = operands[4 if node.op == "SkipLayerNormalization" else 3]  # the simplified form has no beta before it
    return _norm_of_sum(node, _sum_of(operands[0], operands[1], bias))


def _embedding_norm(node: Node, operands: Sequence[Value]) -> Iterator[Intermediate]:
    ids, segment_ids, words, positions, segments = operands[:5]
    position_ids = np.arange(ids.shape[1]) if operands[8] is None else operands[8]
    of_segments = segments[segment_ids] if segment_ids is not None and segments is not None else None
    return _norm_of_sum(node, _sum_of(words[ids], positions[position_ids], of_segments))


def _group_norm(node: Node, operands: Sequence[Value]) -> Iterator[Intermediate]:
    """In InstanceNormalization, each channel is a group."""
    values = operands[0]
    return _variance(node, values.reshape(len(values), node.attribute("num_groups", values.shape[1]), -1), axes=[2])


def _mean_variance_norm(node: Node, operands: Sequence[Value]) -> Iterator[Intermediate]:
    return _variance(node, operands[0], node.attribute("axes", [0, *range(2, operands[0].ndim)]))


def _unit_norm(node: Node, operands: Sequence[Value]) -> Iterator[Intermediate]:
    powers = abs(operands[0].astype(np.float64)) ** node.attribute("p", 2)
    yield Intermediate("sum", peak_of(powers.sum(node.attribute("axis", -1))), is_in_every_kernel=False)


def _biased_activation(node: Node, operands: Sequence[Value]) -> Iterator[Intermediate]:
    yield Intermediate("sum", peak_of(_sum_of(operands[0], operands[1])), is_in_every_kernel=True)


def _by_head(values: NDArray[Any], heads: int) -> NDArray[Any]:
    """Queries or keys as [batch, head, token, channel], which those with four axes are already."""
    return values if values.ndim == 4 else values.reshape(*values.shape[:2], heads, -1).swapaxes(1, 2)


def _scores(node: Node, queries: NDArray[Any], keys: NDArray[Any]) -> Intermediate:
    """Flash attention holds the scores in fp32. The kernel that is taken where it does not apply stores them."""
    keys = keys.repeat(queries.shape[1] // keys.shape[1], 1).swapaxes(2, 3)
    starts = range(0, queries.shape[2], _QUERIES_AT_ONCE)
    peak = max(peak_of(queries[:, :, start : start + _QUERIES_AT_ONCE] @ keys) for start in starts)
    scale = node.attribute("scale") or queries.shape[3] ** -0.5
    return Intermediate("attention score", scale * peak, is_in_every_kernel=False)


def _projections(queries: Value, keys: Value, values: Value) -> Iterator[Intermediate]:
    for name, projection in (("query", queries), ("key", keys), ("value", values)):
        yield Intermediate(name, peak_of(projection), is_in_every_kernel=True)


def _attention(node: Node, operands: Sequence[Value]) -> Iterator[Intermediate]:
    """ONNX's own op of this name takes the queries and keys, and onnxruntime's computes them."""
    if not node.proto.domain:
        queries = _by_head(operands[0], node.attribute("q_num_heads"))
        yield _scores(node, queries, _by_head(operands[1], node.attribute("kv_num_heads")))
        return
    projected = _sum_of(operands[0] @ operands[1], operands[2])
    widths = node.attribute("qkv_hidden_sizes", [projected.shape[-1] // 3] * 3)
    queries, keys, values = np.split(projected, np.cumsum(widths[:2]), -1)
    heads = node.attribute("num_heads")
    yield from _projections(queries, keys, values)
    yield _scores(node, _by_head(queries, heads), _by_head(keys, heads))


def _multi_head_attention(node: Node, operands: Sequence[Value]) -> Iterator[Intermediate]:
    queries, keys, values, bias = operands[:4]
    if bias is not None:
        query_bias, key_bias, value_bias = np.split(bias, [queries.shape[-1], 2 * queries.shape[-1]])
        queries = queries + query_bias
        if keys.ndim == 3:  # those with four axes come from a cache, and have their bias already
            keys, values = keys + key_bias, values + value_bias
        yield from _projections(queries, keys, values)
    heads = node.attribute("num_heads")
    yield _scores(node, _by_head(queries, heads), _by_head(keys, heads))


def _group_query_attention(node: Node, operands: Sequence[Value]) -> Iterator[Intermediate]:
    heads, key_heads = node.attribute("num_heads"), node.attribute("kv_num_heads")
    if operands[1] is None:  # the first operand holds the keys and the values too
        queries, keys, _ = np.split(_by_head(operands[0], heads + 2 * key_heads), [heads, heads + key_heads], 1)
    else:
        queries, keys = _by_head(operands[0], heads), _by_head(operands[1], key_heads)
    yield _scores(node, queries, keys)


_MEASURES: dict[str, _Measure] = {
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _layer_norm,
    "SimplifiedLayerNormalization": _layer_norm,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
    "EmbedLayerNormalization": _embedding_norm,
    "InstanceNormalization": _group_norm,
    "GroupNormalization": _group_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "LpNormalization": _unit_norm,
    "BiasGelu": _biased_activation,
    "FastGelu": _biased_activation,
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
    "SparseAttention": _group_query_attention,
}
