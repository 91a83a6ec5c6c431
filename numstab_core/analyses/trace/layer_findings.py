"""Makes findings of the quantised layers that cause most of the error, each with remedies that were measured."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from numstab_core.analyses.trace.calibration import CalibratedScheme
from numstab_core.base.phrases import counted
from numstab_core.engine.ops.op_records import LayerRecord, OpRecord, row_names
from numstab_core.engine.precision import Operand, Precision
from numstab_core.engine.quantising.schemes import activations_name, parse_activations
from numstab_core.engine.tracing.blame import Blame
from numstab_core.engine.tracing.op_trace import TracedRun
from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled.targets import Target, parse_target
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.rule import Location
from numstab_core.rules.running.causes import DOMINANT_SHARE
from numstab_core.rules.running.layer_causes import LAYER_CAUSES, NOTABLE_LAYER_SHARE, HarmfulLayer, Remedy

_MOST_NAMED_LAYERS = 3
_WIDENED_SHARE = 0.1  # one remedy widens this share of the layers, the worst ones
_WIDER_FORMAT = "int8:channel"

_Change = tuple[str, Precision]  # a remedy to try: in words, and as it is run


class LayerExplainer:
    """Makes the findings about the layers in a trace of a quantisation scheme, as `CauseExplainer` does for other ops.

    `measure` runs the model under another precision, which is how each remedy is tried. `can_be_written` says whether
    `quantize` takes the model.
    """

    def __init__(
        self,
        calibrated: CalibratedScheme,
        run: TracedRun,
        blame: Blame,
        measure: Callable[[Precision], Outcome],
        can_be_written: bool,
    ) -> None:
        self._calibrated = calibrated
        self._run = run
        self._blame = blame
        self._measure = measure
        self._can_be_written = can_be_written
        self._executions: dict[str, list[OpRecord]] = defaultdict(list)  # by the layer's name
        for op in blame.shares:
            if op.layer:
                self._executions[op.layer.name].append(op)
        shares = {name: sum(blame.shares[op] for op in ops) for name, ops in self._executions.items()}
        self._shares = dict(sorted(shares.items(), key=lambda item: -item[1]))  # the worst layer first

    def findings(self, severity: Severity) -> Iterator[Finding]:
        """Yield a finding for each of the worst layers.

        A run that is not safe has at least one, unless an op that is not quantised does more harm.
        """
        layers_dominate = sum(self._shares.values()) >= DOMINANT_SHARE
        for rank, (name, share) in enumerate(list(self._shares.items())[:_MOST_NAMED_LAYERS]):
            if severity is Severity.INFO:
                least_share = DOMINANT_SHARE
            elif rank or not layers_dominate:
                least_share = NOTABLE_LAYER_SHARE
            else:
                least_share = 0.0
            if share >= least_share:
                case = self._case(name, severity, is_worst=rank == 0)
                if case:
                    yield LAYER_CAUSES.choose(case)

    def fewest_to_keep(self, holds: Callable[[Outcome], bool]) -> list[str]:
        """The fewest of the worst layers that must stay unquantised for the output to hold, by their modules' names.

        It is empty if even half of the layers would not do.
        """
        precision = self._run.precision
        worst_first = [name for name in self._shares | precision.layers if name in precision.layers]

        def is_enough(count: int) -> bool:
            return holds(self._measure(_without_layers(precision, worst_first[:count])))

        half = len(worst_first) // 2
        if not half or not is_enough(half):
            return []
        count = bisect.bisect_left(range(half), True, lo=1, key=is_enough)
        return [name.removesuffix(".weight") for name in worst_first[:count]]

    def _case(self, name: str, severity: Severity, is_worst: bool) -> HarmfulLayer | None:
        """The facts about one layer's more harmful operand. None if neither of its operands was rounded."""
        op = max(self._executions[name], key=lambda execution: self._blame.shares[execution])
        layer = op.layer
        assert layer
        harms = [execution.layer.harms for execution in self._executions[name] if execution.layer]
        weights_harm = sum(harm[0] for harm in harms)
        inputs_harm = sum(harm[1] for harm in harms)
        operands = [layer.weights, layer.inputs] if weights_harm >= inputs_harm else [layer.inputs, layer.weights]
        operand = next((operand for operand in operands if operand and operand.format), None)
        if not operand or not operand.format:
            return None

        is_weights = operand is layer.weights
        if is_weights:
            side, format = "weights", operand.format
        else:
            side = "inputs" if layer.weights else "keys or values"
            format = activations_name(parse_target(operand.format))
        changes: list[_Change] = []
        if is_worst:
            changes += self._wider_weights() if is_weights else [self._finer_activations(layer)]
        if layer.name:  # no pattern names the model itself
            changes.append(self._layer_unquantised(layer))
        row_name = row_names(self._run.ops)[op.key]
        return HarmfulLayer(
            location=Location(row_name, module=op.site.module, op=op.site.op, format=self._run.precision.name),
            layer=_layer_subject(name),
            severity=severity,
            effect=self._effect(name, op, weights_harm, inputs_harm),
            side=side,
            format=format,
            spread=operand.spread,
            inputs=layer.inputs.spread if layer.inputs else None,
            before=self._run.outcome,
            can_be_written=self._can_be_written,
            remedies=[Remedy(words, self._measure(precision)) for words, precision in changes],
        )

    def _effect(self, name: str, op: OpRecord, weights_harm: float, inputs_harm: float) -> str:
        """Say how much of the output's error comes from the layer."""
        if not self._run.outcome.scored:
            return "That alone breaks the output."
        share = self._shares[name]
        basis = "measured" if op in self._blame.measured else "estimated"
        text = f"It makes {share:.0%} of the output's error ({basis})"
        if weights_harm and inputs_harm:
            text += f", {weights_harm / (weights_harm + inputs_harm):.0%} of that through its weights"
        is_worst = name == next(iter(self._shares))
        if not is_worst or share >= DOMINANT_SHARE:
            return f"{text}."
        half = 0.5 * sum(self._shares.values())
        layers_for_half = 1 + sum(so_far < half for so_far in accumulate(self._shares.values()))
        return f"{text}. Half of the error comes from {layers_for_half:,} of {counted(len(self._shares), 'layer')}."

    def _layer_unquantised(self, layer: LayerRecord) -> _Change:
        """Run what `--keep` with the layer's name would. For attention, that spares its cache and its projections."""
        pattern = layer.name.removesuffix(".weight")
        options = self._calibrated.asked
        kept = replace(self._calibrated, asked=replace(options, keep=(*options.keep, pattern)))
        return f"Leaving this layer unquantised, with --keep {pattern},", kept.precision

    def _wider_weights(self) -> list[_Change]:
        """Give the worst layers' weights a wider format, or none. Empty if that is `_layer_unquantised` again."""
        precision = self._run.precision
        weights_format = self._calibrated.asked.scheme.weights
        worst_first = [name for name in self._shares if name in precision.layers]
        worst = worst_first[: max(round(_WIDENED_SHARE * len(worst_first)), 1)]
        which = f"the {len(worst):,} worst layers" if len(worst) > 1 else "it"
        if weights_format.name != _WIDER_FORMAT and (weights_format.bits < 8 or len(worst) == 1):
            wider = {name: replace(precision.layers[name], weights=Operand(_WIDER_FORMAT)) for name in worst}
            return [(f"Putting {which} in {_WIDER_FORMAT}", replace(precision, layers=precision.layers | wider))]
        if len(worst) > 1:
            return [(f"Leaving {which} unquantised", _without_layers(precision, worst))]
        return []

    def _finer_activations(self, layer: LayerRecord) -> _Change:
        """Give all activations a finer format, or none. For an attention layer, do so to the KV cache."""
        options = self._calibrated.asked
        current = options.scheme.activations if layer.weights else options.scheme.kv_cache
        assert current
        finer = _finer_format(current)
        if layer.weights:
            scheme = replace(options.scheme, activations=finer)
            flag, operands = "--activations", "activations"
        else:
            scheme = replace(options.scheme, kv_cache=finer)
            flag, operands = "--kv-cache", "KV cache"
        words = f"Using {flag} {activations_name(finer)}" if finer else f"Leaving the {operands} unquantised"
        return words, replace(self._calibrated, asked=replace(options, scheme=scheme)).precision


def _layer_subject(weight_name: str) -> str:
    """What a sentence about the layer with this weight starts with."""
    path = weight_name.removesuffix("weight").rstrip(".")
    if path.isdecimal():
        return f"Layer {path}"
    return path or "The model"


def _without_layers(precision: Precision, names: Sequence[str]) -> Precision:
    layers = {name: formats for name, formats in precision.layers.items() if name not in names}
    return replace(precision, layers=layers)


def _finer_format(format: Target) -> Target | None:
    """The next finer format that runtimes offer for activations, if there is one."""
    if isinstance(format, Format):
        return parse_activations("fp8_e4m3:token") if format.bits == 8 else None
    if format.bits < 8:
        return parse_activations("int8:token" if format.rule.has_free_scales else "fp8_e4m3:token")
    span = {"tensor": "token", "channel": "block32"}.get(str(format.span))
    return parse_activations(f"{format.element.name}:{span}") if span else None
