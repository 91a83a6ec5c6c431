"""A torch module as the engine runs it: at full precision, and under a Precision."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from numstab_core.backends.backend import AdaptInputs, BackendModel
from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.failures import at_full_precision, execute, raised_in
from numstab_core.backends.torch.interception.intercept import Interceptor
from numstab_core.backends.torch.interception.layers.calibrating import Calibrator
from numstab_core.backends.torch.interception.recorded.keeping import ValueKeeper
from numstab_core.backends.torch.interception.recorded.reference import Keeping
from numstab_core.backends.torch.interception.watching import PeakWatcher
from numstab_core.backends.torch.interception.weight_usage import WeightUsage
from numstab_core.backends.torch.layers.calibration import calibration_of
from numstab_core.backends.torch.memory import (
    ResourceForecast,
    RunOptions,
    can_copy,
    checked_forecast,
    placement_for,
    positions_in,
)
from numstab_core.backends.torch.precision.applying import batches_under_precision, model_under_precision
from numstab_core.backends.torch.precision.emulation import DecodingUnderPrecision
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.backends.torch.recording import TorchRecording
from numstab_core.backends.torch.structure import numbered_classes, stored_bytes
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.weights.infinities import infinite_tensors
from numstab_core.backends.torch.weights.lazy_tensors import LazyTensor, Placement
from numstab_core.backends.torch.weights.own_types import (
    input_dtype,
    precision_as_typed,
    runs_on,
    typed_copy,
    with_lost_bits_redrawn,
)
from numstab_core.backends.torch.workload import (
    Batch,
    CallModel,
    Workload,
    call_plainly,
    converter,
    fresh,
    in_its_arithmetic,
    infer,
    lazy_copy,
    private_model,
)
from numstab_core.base.allocator import give_back_memory
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Cost, Execution, Generate, Generated, Probe, Raised
from numstab_core.engine.precision import Precision
from numstab_core.engine.quantising.quantised_layers import Calibration, Layer
from numstab_core.engine.quantising.schemes import Scheme
from numstab_core.engine.tracing.worst_batches import MOST_POSITIONS
from numstab_core.numerics.formats import FP32, FP64, MODEL_FORMATS, TF32, Format
from numstab_core.results.vocabulary import Recipe

Result = TypeVar("Result")


class TorchModel(BackendModel):
    """A torch module at full precision. It works on copies, and leaves the caller's module and inputs alone.

    A copy's large weights take no memory: they are read where they lie, and go to the device as ops use them.
    """

    def __init__(
        self,
        module: nn.Module,
        label: str = "The model",
        options: RunOptions | None = None,
        stored_in: Format | None = None,
        adapt_inputs: AdaptInputs = lambda batch: batch,
    ) -> None:
        """`stored_in` is the format of the files that the module was loaded from, if it was."""
        self.module = module
        self.label = label
        self.options = options or RunOptions()
        self.stored_in = stored_in
        self.adapt_inputs = adapt_inputs
        self.device = self.options.device
        self.device_name = str(self.device)
        self.reference_format = self.options.reference
        self.wide_dtype = dtype_of(self.reference_format)
        self._writes_weights = False
        self._takes_inputs_as_given: bool | None = None  # in its own types; found by trying

    def with_options(self, options: RunOptions) -> Self:
        model = type(self)(self.module, self.label, options, self.stored_in, self.adapt_inputs)
        model.kept_outputs = self.kept_outputs
        return model

    def forecast(self, batches: Sequence[Batch], options: RunOptions) -> ResourceForecast:
        """What an analysis will take. Raises NumstabError if there is not enough free memory."""
        return checked_forecast(self.label, self.module, batches, options)

    def prepared(self, options: RunOptions, batches: Sequence[Batch], progress: Progress) -> Self:
        forecast = self.forecast(batches, options)
        progress(0, f"Expect {forecast}: running {self.label} in {options.reference.name}")
        model = self.with_options(options)
        model.placement = placement_for(self.module, options, reserved=forecast.bytes)
        return model

    def in_float64(self, batches: Sequence[Batch]) -> Self:
        if self.reference_format is FP64:
            return self
        options = replace(self.options, reference=FP64)
        self.forecast(batches, options)
        return self.with_options(options)

    @cached_property
    def placement(self) -> Placement:
        return placement_for(self.module, self.options)

    @cached_property
    def wide_module(self) -> nn.Module:
        """Our own copy of the module, at full precision. Each run takes a further copy of this."""
        return lazy_copy(self.module, self.wide_dtype, self.placement)

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        return tuple(recipe for recipe in Recipe if recipe is not Recipe.LOAD or is_pretrained(self.module))

    @property
    def usual_recipe(self) -> Recipe:
        """Loading builds a model anew from its config, which would lose any change that was made to it in memory."""
        return Recipe.LOAD if self.stored_in else Recipe.CAST

    def precision_for(self, asked: Precision) -> Precision:
        """A module that is in the format already is run as it is typed, since a cast could undo its fix."""
        as_typed = self.own_precision()
        is_plain_cast = asked.recipe == Recipe.CAST and asked.format in MODEL_FORMATS and not asked.layers
        if is_plain_cast and as_typed.narrow is asked.narrow:
            return as_typed
        return asked

    def own_precision(self) -> Precision:
        return precision_as_typed(self.module)

    def with_lost_bits_redrawn(self) -> "TorchModel":
        return TorchModel(with_lost_bits_redrawn(self.module), self.label, self.options, adapt_inputs=self.adapt_inputs)

    def typed_batches(self, batches: Sequence[Batch]) -> tuple[Batch, ...]:
        """Copies of the batches for the module in its own types: as they are given, if it runs on those."""
        batches = [self.adapt_inputs(batch) for batch in batches]
        dtype = input_dtype(self.module)
        has_other_types = any(tensor.is_floating_point() and tensor.dtype != dtype for tensor in tensors_in(batches))
        if has_other_types and self._takes_inputs_as_given is None:
            self._takes_inputs_as_given = runs_on(self.module, batches[0], self.device)
        copy = converter(None if self._takes_inputs_as_given else dtype, self.device)
        return tuple(batch.mapped(copy) for batch in batches)

    def bytes_under(self, precision: Precision) -> int:
        if precision.model.weights != FP32.name:
            return stored_bytes(self.under(precision).build_module())
        return stored_bytes(self.module, self.stored_in)

    def infinite_tensors(self, precision: Precision) -> dict[str, bool]:
        return infinite_tensors(self.under(precision).build_module(), precision, self.module, self.stored_in)

    def numbered_classes(self) -> dict[str, str]:
        return numbered_classes(self.wide_module)

    def describe_run(self, precision: Precision) -> str:
        if self.device.type == "cuda":
            return f"on {torch.cuda.get_device_name(self.device)}"
        if precision.narrow is TF32:
            return "on CPU, with the factors of matmuls and convolutions rounded to TF32"
        if precision.narrow is FP32:
            return "on CPU"
        kernels = "its own kernels' rounding" if self.options.cpu_only else "the worse of its own and a GPU's rounding"
        description = f"on CPU, with {kernels}"
        if precision.recipe == Recipe.AUTOCAST:
            return f"{description} and CUDA's autocast rules"
        if precision.keeps_own_types:
            return f"{description}. It came in {precision.format}, and ran in its own types"
        return description

    def arithmetic_of(self, precision: Precision) -> Precision:
        """The precision as single ops are run under it. For a CPU alone, it leaves the sums to the CPU's kernels."""
        return replace(precision, model=replace(precision.model, sums=None)) if self.options.cpu_only else precision

    def under(self, precision: Precision, call: CallModel = call_plainly) -> "TorchCandidate":
        return TorchCandidate(self, precision, call)

    def run(self, batches: Sequence[Batch], watcher: Interceptor | None = None) -> Iterator[Execution]:
        running: nn.Module | None = None

        def run_one(batch: Batch) -> Execution:
            nonlocal running
            module = fresh(self.workload(())).model if running is None else running
            running = None  # a failure may leave the copy in any state
            outputs = infer(replace(self.workload([batch]), model=module), self.device, watcher)
            running = module
            return Execution(outputs)

        self.placement.start_run()
        for number, batch in enumerate(batches, 1):
            which = f"input {number:,} of these {len(batches):,}" if len(batches) > 1 else "these inputs"
            run = partial(self.attempt, partial(run_one, batch), which)
            yield run() if watcher else self._once(batch, self._way_of_running, run)

    @property
    def _way_of_running(self) -> Hashable:
        """All that the reference's output depends on, beside its module and its batch."""
        return self.adapt_inputs, self.device, self.wide_dtype

    def calibrate(self, batches: Sequence[Batch], schemes: Sequence[Scheme]) -> tuple[list[Layer], Calibration]:
        calibrator = Calibrator()
        for _ in self.run(batches, calibrator):
            pass
        return calibration_of(self.wide_module, calibrator, schemes)

    def record(self, batches: Sequence[Batch], probe: Probe, keeping: Keeping = ValueKeeper) -> TorchRecording:
        self.placement.start_run()
        is_long = max(map(positions_in, batches)) > MOST_POSITIONS
        if is_long and self.placement.kept and self.device.type == "cpu":
            # Its activations need the memory, and beside such products a conversion costs little.
            self.placement.kept.clear()
            give_back_memory()
        return self.attempt(lambda: TorchRecording(self, batches, probe, keeping))

    def generate(self, batches: Sequence[Batch], generate: Generate) -> list[Generated] | Raised | None:
        if not hasattr(self.module, "generate"):
            return None
        run, how = partial(self._generate, batches, generate), (generate, self._way_of_running)
        return self.kept_outputs.generated_for(batches, how, run) if self.kept_outputs else run()

    def _generate(self, batches: Sequence[Batch], generate: Generate) -> list[Generated] | Raised:
        self.placement.start_run()
        workload = fresh(self.workload(batches))
        with in_its_arithmetic(workload):
            return _generated(workload, generate, Interceptor())

    def workload(self, batches: Sequence[Batch]) -> Workload:
        """The full-precision module with copies of these batches. Make it `fresh` before running it."""
        convert = converter(self.wide_dtype, self.device)
        return Workload(
            self.wide_module,
            tuple(self.adapt_inputs(batch).mapped(convert) for batch in batches),
            writes_weights=self._writes_weights,
            held_in=self.wide_dtype,
        )

    def workload_in_memory(self, batches: Sequence[Batch]) -> Workload:
        """The same with plain weights of its own, for work that needs their gradients or writes to them."""
        module = private_model(self.wide_module, self.wide_dtype, self.device)
        return replace(self.workload(batches), model=module)

    def attempt(self, work: Callable[[], Result], inputs: str = "these inputs") -> Result:
        """Do some work at full precision, and raise NumstabError if the model fails.

        A model that writes to its weights, or hands them to other libraries, fails on weights that are read where they
        lie. So after a first failure it is given real copies, and the work is tried again.
        """
        has_lazy_weights = any(isinstance(weight, LazyTensor) for weight in self.wide_module.parameters())
        try:
            with at_full_precision(f"The model fails on {inputs}"):
                return work()
        except NumstabError:
            if not has_lazy_weights or not can_copy(self.wide_module, self.device):
                raise
        self.wide_module = self.workload_in_memory(()).model
        self._writes_weights = True
        return self.attempt(work, inputs)


@dataclass(frozen=True)
class TorchCandidate:
    """A torch module under a Precision."""

    model: TorchModel
    precision: Precision
    call: CallModel = call_plainly  # another way to run a batch, such as one token at a time

    @cached_property
    def traceable(self) -> TorchModel:
        """A rescaling changes the values inside the model, so its ops are traced against the rescaled model."""
        if self.precision.rescale is None:
            return self.model
        in_fp32 = replace(self.precision, format=FP32.name)
        rescaled = model_under_precision(self.model.workload(()), in_fp32, self.model.device)
        return _RescaledModel(rescaled, self.model.label, self.model.options, self.model.stored_in)

    def run(self, batches: Sequence[Batch]) -> Iterator[Execution]:
        module = self.build_module()
        arithmetic = self.model.arithmetic_of(self.precision)
        for batch in batches:
            workload = Workload(module, self.batches_for([batch]), call=self.call)
            yield run_watching_peaks(workload, arithmetic, self.model.device)

    def generate(self, batches: Sequence[Batch], generate: Generate) -> list[Generated] | Raised | None:
        model = self.model
        if not hasattr(model.module, "generate"):
            return None
        module = self.build_module()
        arithmetic = model.arithmetic_of(self.precision)
        return generate_under(Workload(module, self.batches_for(batches)), arithmetic, generate, model.device)

    def build_module(self, full_precision: Workload | None = None) -> nn.Module:
        """A new copy of the module with its weights in their formats, made from `full_precision` if that is given."""
        model = self.model
        model.placement.start_run()
        if self.precision.keeps_own_types:
            return typed_copy(model.module, model.placement)
        return model_under_precision(full_precision or model.workload(()), self.precision, model.device)

    def batches_for(self, batches: Sequence[Batch]) -> tuple[Batch, ...]:
        """Copies of the batches, in the type that this candidate takes."""
        model = self.model
        if self.precision.keeps_own_types:
            return model.typed_batches(batches)
        return batches_under_precision(model.workload(batches).batches, self.precision, model.device)


class _RescaledModel(TorchModel):
    """A model at full precision that has had a fix's rescaling already."""

    def under(self, precision: Precision, call: CallModel = call_plainly) -> TorchCandidate:
        return super().under(replace(precision, rescale=None), call)


def run_watching_peaks(workload: Workload, precision: Precision, device: torch.device) -> Execution:
    """Run a module that is in its formats already, and note each op's peak and what the run costs."""
    usage = WeightUsage(workload.model)
    watcher = PeakWatcher(precision, device, usage)
    execution = execute(workload, device, watcher)
    work = watcher.work.total()
    cost = Cost(bytes=stored_bytes(workload.model), work=work, wide_work=work - watcher.work[watcher.narrow])
    return replace(
        execution,
        weight_use=usage.result(),
        unmeasured=tuple(watcher.unmeasured.values()),
        peaks=watcher.peaks,
        is_finite_throughout=watcher.is_finite_throughout,
        cost=cost,
    )


def generate_under(
    workload: Workload, precision: Precision, generate: Generate, device: torch.device
) -> list[Generated] | Raised:
    """Have a module that is in its formats already generate for each batch."""
    decoding = DecodingUnderPrecision(precision, device)
    with decoding.watching(workload.model):
        return _generated(workload, generate, decoding)


def _generated(workload: Workload, generate: Generate, interceptor: Interceptor) -> list[Generated] | Raised:
    try:
        with workload.model.register_forward_hook(_refuse_nan_logits):
            return [generate(workload.model, batch) for batch in workload.batches]
    except Exception as error:  # the model's own, which the judge reports
        return raised_in(error, interceptor)


def _refuse_nan_logits(module: nn.Module, inputs: Any, output: Any) -> None:
    """Greedy decoding would pick some token from NaN logits, and go on as if nothing had happened."""
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.dim() == 3 and not logits[:, -1].max() < math.inf:
        raise FloatingPointError("the next token's logits are NaN or infinite")
