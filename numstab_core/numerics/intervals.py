"""Confidence intervals."""

import math


def wilson_interval(share: float, cases: int, standard_errors: float) -> tuple[float, float]:
    """The interval of a share of some cases. Unlike the plain formula, it also holds for few cases and for none."""
    pull = standard_errors**2 / cases
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return (share + pull / 2 - reach) / (1 + pull), (share + pull / 2 + reach) / (1 + pull)
