"""What a recorder saw of one update, from its gradient to the next forward pass. A step's note has it as `links`."""

from msgspec import Struct


class Handover(Struct, frozen=True):
    """The gradients of one optimizer's weights, on their way to it. All norms are in the units of the unscaled loss."""

    computed: float  # at the end of the backward pass
    applied: float  # as the optimizer takes them
    scale: float | None  # the loss scale
    before_unscaling: float | None  # as the scaler takes them; None if it was not seen to
    is_carried_over: bool  # whether the backward pass added to the gradients of the last update


class SomeWeights(Struct, frozen=True):
    """The weights at which a link is broken, by the first of them."""

    name: str
    module: str
    tensors: int
    share: float  # of the values that are trained


class Links(Struct, frozen=True, omit_defaults=True):
    """The links from a gradient to the next forward pass. Each set of weights is None if the link holds for all."""

    follows_weights: bool  # whether any weight's gradient could be seen
    handovers: list[Handover] = []
    without_gradient: SomeWeights | None = None  # they run, and an optimizer holds them
    without_optimizer: SomeWeights | None = None  # they get gradients, and stand still
    unmoved: SomeWeights | None = None  # they get gradients and stand still, though an optimizer holds them
    stale: SomeWeights | None = None  # the forward pass uses a copy from before they last moved
    is_cast_stale: bool = False  # whether that copy is a cast
    product_peak: float = 0.0  # of any product of two activations that is beyond fp16
