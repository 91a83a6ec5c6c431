"""Rounds a matrix so that its errors cancel in the model's output. numerics/feedback.py has the inner loop."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from numstab_core.backends.torch.interception.sampling import Sample
from numstab_core.numerics.scaled.feedback import ColumnRounder
from numstab_core.numerics.scaled.grid import Grid

FEWEST_TOKENS = 16  # with fewer, a matrix is rounded to nearest
_COLUMNS_AT_ONCE, _RUNS_OF_ROWS = 64, 8  # the errors of a run reach the others in one product

# A few thousand tokens give a rough picture of the moments, so it is drawn towards independent channels.
_INPUT_DAMPING, _OUTPUT_DAMPING = 1.0, 3.0  # of the median channel's energy. The mean is ruled by massive values.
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


def _importance(sample: Sample) -> Tensor:
    """A token's squared error counts by the size of its gradient. By that size's square, a few tokens would rule."""
    sizes: Tensor = sample.gradients.norm(dim=1, keepdim=True)
    return (sizes / sizes.max()).nan_to_num_(1).sqrt_()


def inputs_of(sample: Sample) -> SecondMoments:
    return SecondMoments.of(sample.inputs * _importance(sample), _INPUT_DAMPING)


def outputs_of(sample: Sample) -> SecondMoments:
    return SecondMoments.of(
        torch.nn.functional.normalize(sample.gradients, eps=1e-30) * _importance(sample), _OUTPUT_DAMPING
    )


@dataclass(frozen=True)
class Feedback:
    """One side's second moments, in `order`, are `unit @ D @ unit.T` for a diagonal D."""

    order: Tensor  # of its channels, by falling energy
    unit: Tensor  # upper triangular, with ones on its diagonal
    _spreads: dict[int, Tensor] = field(default_factory=dict)

    @staticmethod
    def of(side: SecondMoments) -> "Feedback":
        sizes, order = side.energies.sqrt().sort(stable=True)  # rising, and flipped below
        scaled = side.rows.index_select(1, order).div_(sizes).numpy()
        moments = torch.from_numpy(scaled.T @ scaled)  # NumPy computes only one triangle
        moments.diagonal().fill_(1 + _SHRINKING * len(order) / len(scaled) + _LEAST_SHRINKING)
        lower = torch.linalg.cholesky(moments, out=moments).mul_(sizes[:, None])
        return Feedback(order.flip(0), lower.div_(lower.diagonal().clone()).flip(0, 1))

    def left_over(self, rows: Tensor) -> Tensor:
        """What each channel's own rounding error is multiplied by, once later ones have made up for it."""
        ordered = rows.index_select(1, self.order)
        found: Tensor = torch.linalg.solve_triangular(self.unit, ordered.T, upper=True, unitriangular=True)
        return found.T

    def in_runs(self, lines: Tensor, length: int, round_in_place: Callable[[Tensor, Tensor, Tensor], None]) -> Tensor:
        """`lines` has a row for each channel. A few at a time are moved to make up for those before, then rounded.

        `round_in_place` gets those, their places, and the share of each one's error that each later one can take on.
        """
        lines = lines.index_select(0, self.order)
        changes = lines.clone()  # the weights, and once they are rounded, how far they have moved
        for start in range(0, len(lines), length):
            run = slice(start, start + length)
            if start not in self._spreads:
                self._spreads[start] = self.unit[run, run].inverse().contiguous()
            lines[run] += self._spreads[start].T @ (self.unit[:start, run].T @ changes[:start])
            round_in_place(lines[run], self.order[run], self._spreads[start])
            changes[run] -= lines[run]
        return lines.index_select(0, self.order.argsort())


def rounded_with_feedback(matrix: Tensor, grid: Grid, inputs: SecondMoments, outputs: SecondMoments) -> Tensor:
    """Later columns make up for earlier ones by the inputs' moments, and later rows by the gradients'."""
    of_rows, of_columns = Feedback.of(outputs), Feedback.of(inputs)

    def round_rows(rows: Tensor, places: Tensor, _: Tensor) -> None:
        rounder = ColumnRounder(grid, places.numpy())

        def round_columns(*run: Tensor) -> None:
            rounder.round_in_place(*(each.numpy() for each in run))

        rows.copy_(of_columns.in_runs(rows.T.contiguous(), _COLUMNS_AT_ONCE, round_columns).T)

    return of_rows.in_runs(matrix, -(-len(matrix) // _RUNS_OF_ROWS), round_rows)
