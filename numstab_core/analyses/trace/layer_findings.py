"""Puts the quantised layers with most of the error before the rules, each with remedies that were run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from numstab_core.analyses.trace.calibration import CalibratedScheme
from numstab_core.base.phrases import counted
from numstab_core.engine.blame import Blame
from numstab_core.engine.op_records import LayerRecord, OpRecord, row_names
from numstab_core.engine.op_trace import TracedRun
from numstab_core.engine.precision import Operand, Precision
from numstab_core.engine.schemes import activations_name, parse_activations
from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled.targets import Target, parse_target
from numstab_core.results.outcome import Outcome
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.rule import Location
from numstab_core.rules.running.causes import DOMINANT_SHARE
from numstab_core.rules.running.layer_causes import LAYER_CAUSES, NOTABLE_LAYER_SHARE, HarmfulLayer, Remedy

_MOST_NAMED = 3
_WORST_SHARE = 0.1  # of the layers, which one remedy makes wider
_WIDER = "int8:channel"

Change = tuple[str, Precision]  # in words, and as it is run


class LayerExplainer:
    def __init__(
        self, quantised: CalibratedScheme, trial: TracedRun, blame: Blame, run: Callable[[Precision], Outcome]
    ) -> None:
        self._quantised, self._trial, self._blame, self._run = quantised, trial, blame, run
        self._ops: dict[str, list[OpRecord]] = defaultdict(list)
        for op in blame.shares:
            if op.layer:
                self._ops[op.layer.name].append(op)
        shares = {name: sum(blame.shares[op] for op in ops) for name, ops in self._ops.items()}
        self._shares = dict(sorted(shares.items(), key=lambda each: -each[1]))

    def findings(self, severity: Severity) -> Iterator[Finding]:
        """A run that is not safe has at least one, unless an op that is not quantised does more harm."""
        leads = sum(self._shares.values()) >= DOMINANT_SHARE
        for rank, (name, share) in enumerate(list(self._shares.items())[:_MOST_NAMED]):
            least = DOMINANT_SHARE if severity is Severity.INFO else NOTABLE_LAYER_SHARE if rank or not leads else 0
            if share >= least and (case := self._case(name, severity, is_first=not rank)):
                yield LAYER_CAUSES.choose(case)

    def _case(self, name: str, severity: Severity, is_first: bool) -> HarmfulLayer | None:
        op = max(self._ops[name], key=self._blame.shares.__getitem__)
        layer = op.layer
        assert layer
        weights, inputs = (sum(each.layer.harms[side] for each in self._ops[name] if each.layer) for side in (0, 1))
        sides = [layer.weights, layer.inputs] if weights >= inputs else [layer.inputs, layer.weights]
        if not (side := next((each for each in sides if each and each.format), None)) or not side.format:
            return None
        is_weights = side is layer.weights
        changes = [*self._of_the_scheme(layer, is_weights)] * is_first + [*self._of_one(layer)]
        return HarmfulLayer(
            Location(row_names(self._trial.ops)[op.key], op.site.module, op.site.op, self._trial.precision.name),
            f"Layer {own}" if (own := name.removesuffix("weight").rstrip(".")).isdecimal() else own or "The model",
            severity,
            self._effect(name, op, weights, inputs),
            "weights" if is_weights else "inputs" if layer.weights else "keys or values",
            side.format if is_weights else activations_name(parse_target(side.format)),
            side.spread,
            layer.inputs.spread if layer.inputs else None,
            self._trial.outcome,
            [Remedy(words, self._run(precision)) for words, precision in changes],
        )

    def _effect(self, name: str, op: OpRecord, weights: float, inputs: float) -> str:
        if not self._trial.outcome.scored:
            return "That alone breaks the output."
        basis = "measured" if op in self._blame.measured else "estimated"
        split = f", {weights / (weights + inputs):.0%} of that through its weights" if weights and inputs else ""
        text = f"It makes {self._shares[name]:.0%} of the output's error ({basis}){split}."
        if name != next(iter(self._shares)) or self._shares[name] >= DOMINANT_SHARE:
            return text
        half = 1 + sum(total < 0.5 * sum(self._shares.values()) for total in accumulate(self._shares.values()))
        return f"{text} Half of the error comes from {half:,} of {counted(len(self._shares), 'layer')}."

    def _of_one(self, layer: LayerRecord) -> Iterator[Change]:
        if layer.weights:
            words = f"Leaving it unquantised, with --keep {layer.name.removesuffix('.weight')},"
            yield words, _without(self._trial.precision, [layer.name])

    def _of_the_scheme(self, layer: LayerRecord, is_weights: bool) -> Iterator[Change]:
        precision, asked = self._trial.precision, self._quantised.asked
        if is_weights:
            worst = [name for name in self._shares if name in precision.layers]
            worst = worst[: max(round(_WORST_SHARE * len(worst)), 1)]
            which = f"the {len(worst):,} worst layers" if len(worst) > 1 else "it"
            if asked.scheme.weights.name != _WIDER and (asked.scheme.weights.bits < 8 or len(worst) == 1):
                wider = {name: replace(precision.layers[name], weights=Operand(_WIDER)) for name in worst}
                yield f"Putting {which} in {_WIDER}", replace(precision, layers=precision.layers | wider)
            elif len(worst) > 1:
                yield f"Leaving {which} unquantised", _without(precision, worst)
            return
        field, option = ("activations", "--activations") if layer.weights else ("kv_cache", "--kv-cache")
        finer = _finer(getattr(asked.scheme, field))
        scheme = replace(asked.scheme, activations=finer) if layer.weights else replace(asked.scheme, kv_cache=finer)
        words = (
            f"Using {option} {activations_name(finer)}"
            if finer
            else f"Leaving the {field.replace('kv_', 'KV ')} unquantised"
        )
        yield words, replace(self._quantised, asked=replace(asked, scheme=scheme)).precision


def _without(precision: Precision, names: Sequence[str]) -> Precision:
    return replace(precision, layers={name: own for name, own in precision.layers.items() if name not in names})


def _finer(format: Target) -> Target | None:
    """The next step that runtimes offer for activations, if there is one."""
    if isinstance(format, Format):
        return parse_activations("fp8_e4m3:token") if format.bits == 8 else None
    if format.bits < 8:
        return parse_activations("int8:token" if format.rule.has_free_scales else "fp8_e4m3:token")
    span = {"tensor": "token", "channel": "block32"}.get(str(format.span))
    return parse_activations(f"{format.element.name}:{span}") if span else None
