"""Rounds a matrix so that its errors cancel in the model's output. numerics/scaled/feedback.py has the inner loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from numstab_core.backends.torch.interception.layers.sampling import LayerSample, VocabularySample
from numstab_core.backends.torch.weights.fast_product import fast_product
from numstab_core.numerics.scaled.feedback import ColumnRounder
from numstab_core.numerics.scaled.grid import AnyGrid

FEWEST_TOKENS = 16  # with fewer, a matrix is rounded to nearest
# Columns and rows are rounded in runs, and the errors of a run reach the later ones in one product.
_COLUMNS_AT_ONCE = 64
_RUNS_OF_ROWS = 8
_CHANNELS_AT_ONCE = 128
_ROWS_WITHOUT_FEEDBACK = 2048

# A few thousand tokens give a rough picture of the moments, so it is drawn towards independent channels.
# Damping is added to each channel's energy, in multiples of the median channel's. The mean is ruled by massive values.
_INPUT_DAMPING = 1.0
_OUTPUT_DAMPING = 3.0
_VOCABULARY_DAMPING = 0.5  # with less, an embedding does worse on the tokens of other domains
_SHRINKING = 0.15  # of each channel's own energy, where there are as many tokens as channels
_LEAST_SHRINKING = 0.01  # so that fp32 can factor it


@dataclass(frozen=True)
class SecondMoments:
    """A matrix's inputs, or the gradients of its outputs, with a row for each token."""

    rows: Tensor
    energies: Tensor  # of each channel, damped

    @staticmethod
    def of(rows: Tensor, damping: float) -> "SecondMoments":
        energies = rows.square().sum(0)
        live = energies[energies > 0]
        return SecondMoments(rows, energies + (damping * live.median() if len(live) else 1))


def _importance(sample: LayerSample) -> Tensor:
    """A weight for each token, so that its squared error counts by the size of its gradient.

    By the square of that size, a few tokens would rule.
    """
    sizes: Tensor = sample.gradients.norm(dim=1, keepdim=True)
    return (sizes / sizes.max()).nan_to_num_(1).sqrt_()


def input_moments(sample: LayerSample | VocabularySample) -> SecondMoments:
    """The second moments of a matrix's inputs, or of an embedding's or a head's directions."""
    if isinstance(sample, VocabularySample):
        return SecondMoments.of(sample.directions, _VOCABULARY_DAMPING)
    return SecondMoments.of(sample.inputs * _importance(sample), _INPUT_DAMPING)


def plain_input_moments(rows: Tensor) -> SecondMoments:
    """The second moments of a matrix's inputs, where there are no gradients to say which tokens matter most."""
    return SecondMoments.of(rows, _INPUT_DAMPING)


def output_moments(sample: LayerSample) -> SecondMoments:
    """The second moments of the gradients of a matrix's outputs."""
    sizes = sample.gradients.norm(dim=1, keepdim=True).clamp_(min=1e-30)
    return SecondMoments.of(sample.gradients * (_importance(sample) / sizes), _OUTPUT_DAMPING)


@dataclass(frozen=True)
class ErrorFeedback:
    """How the channels on one side of a matrix can make up for each other's rounding errors, as in GPTQ.

    That side's second moments, in `order`, are `unit @ D @ unit.T` for a diagonal D.
    """

    order: Tensor  # of its channels, by falling energy
    unit: Tensor  # upper triangular, with ones on its diagonal
    _spreads: dict[int, Tensor] = field(default_factory=dict)  # the inverse of each run's block of `unit`, by its start

    @staticmethod
    def of(side: SecondMoments) -> "ErrorFeedback":
        sizes, order = side.energies.sqrt().sort(stable=True)  # rising, and flipped below
        channels = side.rows.T.contiguous().index_select(0, order).div_(sizes[:, None])
        diagonal = 1 + _SHRINKING * len(order) / len(side.rows) + _LEAST_SHRINKING
        lower = _cholesky_of_moments(channels, diagonal).mul_(sizes[:, None])
        return ErrorFeedback(order.flip(0), lower.div_(lower.diagonal().clone()).flip(0, 1))

    def left_over(self, rows: Tensor) -> Tensor:
        """What each channel's own rounding error is multiplied by, once later ones have made up for it."""
        ordered = rows.index_select(1, self.order)
        solved: Tensor = torch.linalg.solve_triangular(self.unit, ordered.T, upper=True, unitriangular=True)
        return solved.T

    def in_runs(self, lines: Tensor, length: int, round_in_place: Callable[[Tensor, Tensor, Tensor], None]) -> Tensor:
        """Rounds `lines`, which has a row for each channel, in runs that first make up for the errors before them.

        `round_in_place` gets a run, its channels, and the share of each one's error that each later one can take on.
        """
        lines = lines.index_select(0, self.order)
        changes = lines.clone()  # the weights, and once they are rounded, how far they have moved
        for start in range(0, len(lines), length):
            run = slice(start, start + length)
            if start not in self._spreads:
                self._spreads[start] = _inverse_of_upper(self.unit[run, run]).contiguous()
            lines[run] += self._spreads[start].T @ fast_product(self.unit[:start, run].T, changes[:start])
            round_in_place(lines[run], self.order[run], self._spreads[start])
            changes[run] -= lines[run]
        return lines.index_select(0, self.order.argsort())


def _cholesky_of_moments(channels: Tensor, diagonal: float) -> Tensor:
    """The Cholesky factor of `channels @ channels.T` with this on its diagonal, a block of columns at a time.

    Only the lower half of the moments is ever computed, and nearly all the work is in products, which are the fastest.
    """
    lower = channels.new_zeros(len(channels), len(channels))
    for start in range(0, len(channels), _CHANNELS_AT_ONCE):
        stop = start + _CHANNELS_AT_ONCE
        columns = fast_product(channels[start:], channels[start:stop].T)
        columns.diagonal().fill_(diagonal)
        columns -= fast_product(lower[start:, :start], lower[start:stop, :start].T)
        corner = lower[start:stop, start:stop] = torch.linalg.cholesky(columns[:_CHANNELS_AT_ONCE])
        lower[stop:, start:stop] = fast_product(columns[_CHANNELS_AT_ONCE:], _inverse_of_upper(corner.T))
    return lower


def _inverse_of_upper(triangle: Tensor) -> Tensor:
    identity = torch.eye(len(triangle), dtype=triangle.dtype)
    inverse: Tensor = torch.linalg.solve_triangular(triangle, identity, upper=True)
    return inverse


def rounded_with_feedback(
    matrix: Tensor, grid: AnyGrid, inputs: SecondMoments, outputs: SecondMoments | None
) -> Tensor:
    """Rounds a matrix to its grid, so that later columns and rows make up for the errors of earlier ones.

    Columns do so by the moments of the inputs, and rows by those of the outputs' gradients, if they are given.
    """
    column_feedback = ErrorFeedback.of(inputs)

    def round_rows(rows: Tensor, row_numbers: Tensor, _spread: Tensor | None = None) -> None:
        rounder = ColumnRounder(grid, row_numbers.numpy())

        def round_columns(columns: Tensor, column_numbers: Tensor, spread: Tensor) -> None:
            rounder.round_in_place(columns.numpy(), column_numbers.numpy(), spread.numpy())

        rows.copy_(column_feedback.in_runs(rows.T.contiguous(), _COLUMNS_AT_ONCE, round_columns).T)

    if outputs:
        return ErrorFeedback.of(outputs).in_runs(matrix, math.ceil(len(matrix) / _RUNS_OF_ROWS), round_rows)
    rounded = matrix.clone()
    for row_numbers in torch.arange(len(matrix)).split(_ROWS_WITHOUT_FEEDBACK):
        round_rows(rounded[row_numbers[0] : row_numbers[-1] + 1], row_numbers)
    return rounded
