"""Estimates the harm that an error in a weight does to the output, without running the model with that error."""

from typing import Any


class WeightSensitivity:
    """For each element of a weight, the harm of an error there, over that error's square.

    A task's probe is a random gradient for the output, scaled so that the mean of (gradient . error)**2 is the harm of
    an error in the output. Sent back to a weight, it gives a gradient g. Rounding errors e are nearly independent, so
    their harm is the sum of g**2 * e**2: the diagonal of the Fisher information, where the harm is a KL.
    """

    def __init__(self) -> None:
        self._squares: Any = None  # an array of the weight's shape, in the type of the gradients

    def add(self, gradient: Any, share: float = 1.0) -> None:
        """Add the weight's gradient for one probe. `share` is 1/n for each of n probes that cover the same output."""
        squares = gradient * gradient
        squares *= share
        if self._squares is None:
            self._squares = squares
        else:
            self._squares += squares

    @property
    def total(self) -> float:
        """The harm of an error of 1 in every element. It is 0 for a weight that no input has reached."""
        return 0.0 if self._squares is None else float(self._squares.sum())

    def harm_of(self, errors: Any) -> float:
        """The harm of these errors, which have the weight's shape. Their array is used as working space."""
        errors *= errors
        errors *= self._squares
        return float(errors.sum())
