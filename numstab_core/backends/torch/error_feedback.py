"""Rounds a matrix so that its errors cancel on the inputs that it gets. numerics/feedback.py has the inner loop."""

from dataclasses import dataclass

import torch
from torch import Tensor

from numstab_core.backends.torch.interception.sampling import Sample
from numstab_core.numerics.feedback import ColumnRounder
from numstab_core.numerics.grid import Grid

FEWEST_TOKENS = 16  # with fewer, a matrix is rounded to nearest
_RUN = 64  # columns, whose errors reach the others in one product
# A few thousand tokens give a rough picture of the inputs, so it is drawn towards independent channels.
_DAMPING = 0.5  # of the median channel's energy. The mean is ruled by a few massive inputs.
_SHRINKING = 0.1  # of each channel's own, where there are as many tokens as channels
_LEAST_SHRINKING = 0.01  # so that fp32 can factor it


def weighted_inputs(sample: Sample) -> Tensor:
    """A token's squared error counts by the size of its gradient. By its square, a few tokens would rule."""
    sizes: Tensor = sample.gradients.norm(dim=1, keepdim=True)
    return sample.inputs * (sizes / sizes.max()).nan_to_num_(1).sqrt_()


def energies_of(inputs: Tensor) -> Tensor:
    """Of each channel, damped."""
    energies = inputs.square().sum(0)
    live = energies[energies > 0]
    return energies + (_DAMPING * live.median() if len(live) else 1)


@dataclass(frozen=True)
class Feedback:
    """The inputs' second moments, in `order`, are `unit @ D @ unit.T` for a diagonal D."""

    order: Tensor  # of the columns, by falling energy
    unit: Tensor  # upper triangular, with ones on its diagonal

    @staticmethod
    def of(inputs: Tensor) -> "Feedback":
        sizes, order = energies_of(inputs).sqrt_().sort(stable=True)  # rising, and flipped below
        scaled = inputs.index_select(1, order).div_(sizes).numpy()
        moments = torch.from_numpy(scaled.T @ scaled)  # NumPy computes only one triangle
        moments.diagonal().fill_(1 + _SHRINKING * inputs.shape[1] / len(inputs) + _LEAST_SHRINKING)
        lower = torch.linalg.cholesky(moments, out=moments).mul_(sizes[:, None])
        return Feedback(order.flip(0), lower.div_(lower.diagonal().clone()).flip(0, 1))

    def left_over(self, inputs: Tensor) -> Tensor:
        """What each column's own rounding error is multiplied by, once later columns have made up for it."""
        found: Tensor = torch.linalg.solve_triangular(
            self.unit, inputs[:, self.order].T, upper=True, unitriangular=True
        )
        return found.T

    def rounded(self, matrix: Tensor, grid: Grid) -> Tensor:
        columns, rounder = matrix.T[self.order], ColumnRounder(grid, len(matrix))
        changes = columns.clone()  # the weights, and once a column is rounded, how far it has moved
        for start in range(0, len(columns), _RUN):
            run = slice(start, start + _RUN)
            own = self.unit[run, run]
            spread = torch.linalg.solve_triangular(own, torch.eye(len(own)), upper=True, unitriangular=True)
            columns[run] += spread.T @ (self.unit[:start, run].T @ changes[:start])
            rounder.round_in_place(columns[run].numpy(), self.order[run].numpy(), spread.numpy())
            changes[run] -= columns[run]
        return columns[self.order.argsort()].T.contiguous()
