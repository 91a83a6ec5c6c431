"""The size of every layer's activations, with masks left out."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.masks import could_be_fill, is_additive_mask
from numstab_core.numerics.summarise import summarise
from numstab_core.results.sites import Site

_MASKING = ("masked_fill", "where")


@dataclass(frozen=True)
class ActivationSize:
    site: Site
    peak: float
    variance: float
    invalid: int


class Activations(Interceptor):
    """Measures each op whose result depends on an input or a parameter, which must require gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[object, ActivationSize] = {}
        self._masked = WeakIdKeyDictionary()

    def _brings_mask(self, operand: Tensor) -> bool:
        constant = not operand.requires_grad or operand.is_leaf
        return operand in self._masked or (constant and is_additive_mask(operand))

    def handle(self, call: Call) -> Any:
        result = call.run()
        if (value := call.value(result)) is None or not value.requires_grad:
            return result
        data = value.detach()
        if could_be_fill(float(data.min())) and (call.op in _MASKING or any(map(self._brings_mask, call.operands))):
            kept = data[~could_be_fill(data)]
            if kept.numel():
                self._masked[value], data = True, kept
        if not call.is_view(value):
            values = summarise(as_array(data)).values
            spread = values.deviation.root_mean(values.finite) if values.finite else math.nan
            invalid = values.nan + values.positive_inf + values.negative_inf
            # A hand-written norm or activation squares and cubes on the way; only its result is a layer's.
            inner = any(word in call.module_class.lower() for word in ("norm", "activation"))
            key = (call.key.site.module, call.key.call) if inner else call.key
            self.found[key] = ActivationSize(call.key.site, values.peak, spread**2, invalid)
        return result
