"""Measures the size of every layer's activations, with masks left out."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.engine import name_guesses
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.masks import could_be_fill, is_additive_mask
from numstab_core.numerics.summarise import summarise
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import OpType

_MASKING_OPS = ("masked_fill", "where")


@dataclass(frozen=True)
class ActivationSize:
    """How large one op's result is."""

    site: Site
    peak: float
    variance: float
    invalid: int  # how many of its values are NaN or infinite


class ActivationMeter(Interceptor):
    """Measures each op whose result depends on an input or a parameter, which must require gradients.

    Of a hand-written norm or activation only the result counts, since it squares and cubes on the way there.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[object, ActivationSize] = {}  # in the order in which the ops ran
        self._masked = WeakIdKeyDictionary()  # the results that have a mask's fill in them

    def handle(self, call: Call) -> Any:
        result = call.run()
        tensor = call.value(result)
        if tensor is None or not tensor.requires_grad:
            return result
        values = self._without_fill(call, tensor)
        if not call.is_view(tensor):
            is_one_step = name_guesses.op_type_of_class(call.module_class) in (OpType.NORM, OpType.ACTIVATION)
            key = (call.key.site.module, call.key.call) if is_one_step else call.key
            self.sizes[key] = _size_of(call.key.site, values)
        return result

    def _without_fill(self, call: Call, result: Tensor) -> Tensor:
        """The result's values, without the fill of a mask that this op applies or passes on."""
        values = result.detach()
        if not could_be_fill(float(values.min())):
            return values
        if call.op not in _MASKING_OPS and not any(map(self._brings_mask, call.operands)):
            return values
        unmasked = values[~could_be_fill(values)]
        if not unmasked.numel():
            return values
        self._masked[result] = True
        return unmasked

    def _brings_mask(self, operand: Tensor) -> bool:
        is_constant = not operand.requires_grad or operand.is_leaf
        return operand in self._masked or (is_constant and is_additive_mask(operand))


def _size_of(site: Site, values: Tensor) -> ActivationSize:
    statistics = summarise(as_array(values)).values
    deviation = statistics.deviation.root_mean(statistics.finite) if statistics.finite else math.nan
    invalid = statistics.nan + statistics.positive_inf + statistics.negative_inf
    return ActivationSize(site, peak=statistics.peak, variance=deviation**2, invalid=invalid)
