"""The candidate's run, with each op measured against the reference and against itself at full precision."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.interception.fused import peak_score
from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.interception.layers.layer_harms import layer_record
from numstab_core.backends.torch.interception.recorded.reference import RecordedReference
from numstab_core.backends.torch.interception.weight_usage import WeightUsage
from numstab_core.backends.torch.isolation import generator_of, tf32_set
from numstab_core.backends.torch.precision import autocast
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.backends.torch.precision.operand_rounding import RoundedCall
from numstab_core.backends.torch.private import version_of
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.weights.lazy_tensors import storage_of
from numstab_core.backends.torch.workload import Workload
from numstab_core.base.errors import one_line
from numstab_core.base.progress import Progress
from numstab_core.engine.ops import op_names
from numstab_core.engine.ops.alignment import counterpart_of
from numstab_core.engine.ops.op_measures import ABSORPTION_SAMPLE, absorbed_share, measure_op
from numstab_core.engine.ops.op_records import OpRecord
from numstab_core.engine.precision import Precision
from numstab_core.numerics.arrays import as_array
from numstab_core.results.sites import Site

_ARITHMETIC = op_names.CASTS | op_names.SUMS | {"mul", "div", "outer"}
_OTHER_EPSILON = 64  # times the reference's constant. The root of fp16's eps is 90 times that of fp32's.
_LARGEST_EPSILON = 0.1  # the root of bf16's eps is 0.088


def _weights_and_inputs(workload: Workload) -> Iterator[tuple[Any, Tensor]]:
    yield from workload.model.named_parameters(remove_duplicate=False)
    yield from workload.model.named_buffers(remove_duplicate=False)
    yield from enumerate(tensors_in(workload.batches))


class OpTracer(UnderPrecision):
    """Runs the candidate, and leaves an `OpRecord` in `records` for each op that computes something.

    Each op is compared with its counterpart in `reference`, and is run a second time in `wide`, the reference's type,
    to tell its own error from what it was given. `unrounded` is the candidate before its cast. The torch back end makes
    one for each trace.
    """

    def __init__(
        self,
        precision: Precision,
        device: torch.device,
        candidate: Workload,
        unrounded: Workload,
        reference: RecordedReference,
        wide: torch.dtype,
        progress: Progress,
    ) -> None:
        super().__init__(precision, device)
        self.records: list[OpRecord] = []
        self.usage = WeightUsage(candidate.model)
        self.autocast_storages: set[int] = set()  # of the operands that autocast has cast
        self._reference, self._wide, self._progress = reference, wide, progress
        self._shapes = {key: kept.shape for key, kept in reference.ops.items()}
        self._generator = generator_of(device)
        self._makers = WeakIdKeyDictionary()  # the record of the op that made each tensor
        self._originals = WeakIdKeyDictionary()  # what each weight or input was before the cast, and its version
        originals = dict(_weights_and_inputs(unrounded))
        for name, tensor in _weights_and_inputs(candidate):
            if tensor.dtype == self.narrow != wide and name in originals and originals[name].shape == tensor.shape:
                self._originals[tensor] = originals[name], version_of(tensor)

    def _original(self, tensor: Tensor) -> Tensor | None:
        """What a weight or an input was before the cast. None for any other tensor, or once it is overwritten."""
        original, version = self._originals.get(tensor, (None, None))
        return original if version == version_of(tensor) else None

    def _at_full_precision(self, call: Call) -> Call:
        """The call on the same activations, but with unrounded weights and at full precision."""

        def widen(tensor: Tensor) -> Tensor:
            original = self._original(tensor)
            return (tensor if original is None else original).to(self._wide, copy=tensor is call.target)

        swaps = {used: true for true, used in self._epsilons(call).items()}
        return call.mapped(widen, {self.narrow: self._wide}).with_constants(swaps)

    def _epsilons(self, call: Call) -> dict[float, float]:
        """The reference's small constants, each with the far larger one in the call, as `finfo(dtype).eps` is."""
        kept = self._reference.ops.get(call.key)
        pairs = zip(kept.constants if kept else (), call.constants, strict=False)
        return {true: used for true, used in pairs if 0 < _OTHER_EPSILON * true < used < _LARGEST_EPSILON}

    def _rounded_operands(self, call: Call) -> tuple[bool, ...]:
        """For each operand, whether it was rounded on its way in: as a weight or an input, or by autocast or TF32."""
        if (self.autocast_dtype and call.op in autocast.LOWER) or self.is_in_tf32(call):
            return tuple(format_of_dtype(operand.dtype) is not self.precision.narrow for operand in call.operands)
        return tuple(self._original(operand) is not None for operand in call.operands)

    def handle(self, call: Call) -> Any:
        self.usage.note(call)
        rounded = self._rounded_operands(call)
        if self.autocast_dtype and call.op in autocast.LOWER:
            self.autocast_storages.update(map(storage_of, call.operands))
        exact_call = self._at_full_precision(call) if call.in_place else None  # before its operand is overwritten
        terms = call.operands
        if exact_call is not None and exact_call.target is not None and call.op in op_names.SUMS:
            terms = [exact_call.target.clone()]
        random_state = self._generator.get_state()
        quantised = self.quantised(call)
        result = self.execute(quantised.call if quantised else call)
        value = call.real_or_complex_value(result)
        if value is None:
            if any(tensor.is_floating_point() and tensor.layout != torch.strided for tensor in tensors_in(result)):
                self._leave_out(call.key.site, "its result is sparse or nested")
            return result
        with self.without_autocast(), torch.no_grad(), self._measuring(call, value):
            takes_weight = bool(rounded) and rounded[0]
            if not quantised and (call.is_view(value) or (call.op in op_names.CASTS and takes_weight)):
                self._pass_on(call, result, of_weight=takes_weight)
                return result
            exact = None
            is_rounded = value.dtype == self.narrow != self._wide or any(rounded) or quantised
            if (is_rounded or self._epsilons(call)) and call.op not in op_names.RANDOM:
                exact = self._exact_result(call, exact_call or self._at_full_precision(call), random_state)
            record = self._record(call, value, exact, rounded, terms)
            if quantised and exact is not None:
                self._add_layer(record, call, quantised, value, exact)
            self.records.append(record)
            self._makers[value] = record
        self._progress(len(self.records) / max(len(self._shapes), len(self.records), 1), call.key.site.module)
        return result

    def _exact_result(self, call: Call, exact_call: Call, random_state: Tensor) -> Tensor | None:
        """Runs the op again at full precision. None if it takes only the narrow type, and so has no error to find."""
        self._generator.set_state(random_state)  # attention and RNNs have dropout inside
        if call.op in ("half", "bfloat16"):
            operand: Tensor = exact_call.args[0]
            return operand
        try:
            with tf32_set(False) if self.is_in_tf32(call) else nullcontext():
                return exact_call.value(exact_call.run())
        except RuntimeError:
            return None

    def _add_layer(self, record: OpRecord, call: Call, quantised: RoundedCall, value: Tensor, exact: Tensor) -> None:
        """Adds to a quantised product's record how much of its error comes from the weights, and from the inputs."""
        use = quantised.use
        with_rounded_weights = value
        if quantised.activations:
            with_rounded_weights = self._at_full_precision(quantised.weights_only).run() if use else exact
        record.layer = layer_record(
            self.precision,
            call,
            quantised,
            error_from_weights=with_rounded_weights - exact,
            error_from_inputs=value - with_rounded_weights,
            gradient=self._reference.gradient(record.counterpart) if record.counterpart else None,
        )
        record.own = replace(record.own, harm=sum(record.layer.harms))

    def missed(self, site: Site, result: Any) -> None:
        if any(map(is_real, tensors_in(result))):
            self._leave_out(site, "it runs inside vmap, which hides its values")

    @contextmanager
    def _measuring(self, call: Call, value: Tensor) -> Iterator[None]:
        """Reports a failure to measure an op in the result. It is ours, and must not pass for the model's."""
        try:
            yield
        except Exception as error:
            self._leave_out(call.key.site, f"measuring it raised {one_line(error).rstrip('.')}", value.numel())

    def _pass_on(self, call: Call, result: Any, of_weight: bool) -> None:
        """Gives a view its base's maker. A view or a cast of a weight is still that weight, with an original."""
        for view in tensors_in(result):
            maker = self._makers.get(call.sources[0])
            if maker:
                self._makers[view] = maker
        if not of_weight:
            return
        exact_call = self._at_full_precision(call)
        if call.op in op_names.CASTS:
            originals = exact_call.operands[:1]
        else:
            originals = list(filter(is_real, tensors_in(exact_call.run())))
        for view, original in zip(filter(is_real, tensors_in(result)), originals, strict=False):
            if view.shape == original.shape:
                self._originals[view] = original, version_of(view)

    def _flat(self, tensor: Tensor) -> NDArray[Any]:
        """The values as a flat array in the reference's type. A complex number counts as its two parts."""
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        return as_array(real.to(self._wide)).ravel()

    def _record(
        self, call: Call, value: Tensor, exact: Tensor | None, rounded: tuple[bool, ...], terms: list[Tensor]
    ) -> OpRecord:
        """Measures an op's result. `exact` is that at full precision, and `terms` are what a sum adds up."""
        shape = tuple(value.shape)
        format = format_of_dtype(value.dtype)
        result = self._flat(value)
        true = result if exact is None or exact.shape != value.shape else self._flat(exact)
        makers = [self._makers.get(operand) for operand in call.sources]
        counterpart = counterpart_of(call.key, shape, makers[0] if makers else None, self._shapes)
        reference = gradient = None
        if counterpart:
            reference = self._flat(self._reference.value(counterpart))
            reference_gradient = self._reference.gradient(counterpart)
            gradient = None if reference_gradient is None else self._flat(reference_gradient)
        absorbed = 0.0
        if call.op in op_names.SUMS and true is not result:
            samples = (self._flat(term.reshape(-1)[:ABSORPTION_SAMPLE]) for term in terms if term.shape == value.shape)
            absorbed = absorbed_share(result[:ABSORPTION_SAMPLE], true[:ABSORPTION_SAMPLE], samples)
        measures = measure_op(format, result, true, reference, gradient)
        return OpRecord(
            key=call.key,
            op_type=op_names.op_type(call.op, call.module_class),
            shape=shape,
            format=format,
            values=measures.values,
            accumulated=measures.accumulated,
            own=measures.own,
            sensitive=measures.sensitive,
            counterpart=counterpart,
            rounded_operands=rounded,
            inputs=list(filter(None, makers)),
            constants=call.constants,
            from_integers=_is_from_integers(call),
            absorbed=absorbed,
            peak_score=peak_score(call) if call.op in op_names.ATTENTION else 0.0,
            kernel=self.last_kernel,
            epsilons=self._epsilons(call),
        )


def _is_from_integers(call: Call) -> bool:
    """Whether the op turns whole numbers, such as positions, into floats."""
    if call.op not in _ARITHMETIC:
        return call.op == "arange"
    return any(t.numel() > 1 for t in tensors_in(call.args) if not t.is_floating_point() and t.dtype != torch.bool)
