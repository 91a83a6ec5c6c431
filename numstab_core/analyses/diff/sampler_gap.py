"""How far a sampler, which decodes with a cache, is from a trainer, which runs whole texts, in the same 16 bits."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.analyses.diff.model_pair import ModelPair
from numstab_core.backends.torch.pairing.cached_decoding import DecoderInputs, attention_windows, run_cached
from numstab_core.backends.torch.pairing.execution_modes import AlignTensors
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.results.details import SamplerGap

_LONGEST_PATCHED = 512  # tokens. Every module's values are kept for them.
_MOST_BATCHES = 12
_LIKELY = 1e-3  # the least probability of a token that counts towards the largest gap
_NOTABLE_SHARE = 0.05


@torch.no_grad()
def sampler_gap(pair: ModelPair) -> SamplerGap | None:
    """Measure the gap at the decoded positions of some batches. Returns None if either run is not finite.

    The model runs on torch's own kernels, with no op emulated, since it is their order of summing that makes the gap.
    """
    model = pair.candidate.executable
    assert isinstance(model, TorchModel)
    candidate = model.under(pair.precision)
    module = candidate.build_module()
    chosen = pair.model.batches[:: math.ceil(len(pair.model.batches) / _MOST_BATCHES)]
    batches = candidate.batches_for(chosen)
    gaps = []
    for batch in batches:
        both = _both_ways(module, batch)
        if not all(logits.isfinite().any(-1).all() for logits in both):
            return None
        gaps.append(_gaps(*both))
    mean, kl, largest = torch.cat(gaps, 1)

    def short_and_far_apart(index: int) -> tuple[int, float]:
        return -max(pair.model.task.size_of(chosen[index]), _LONGEST_PATCHED), float(gaps[index][0].mean())

    patched = _PatchedDecoding()
    patched.run(module, batches[max(range(len(gaps)), key=short_and_far_apart)])
    return SamplerGap(
        tokens=len(mean),
        mean=float(mean.mean()),
        largest=float(largest.max()),
        kl=float(kl.mean()),
        modules=patched.shares(),
    )


def _both_ways(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the sampler's logits and the trainer's, at the decoded positions."""
    inputs = DecoderInputs.of(model, batch)
    is_decoded = inputs.is_real & inputs.decoded_positions(attention_windows(model.config))
    return run_cached(model, batch, lambda window: None)["logits"][is_decoded], _logits_in_one_pass(model, inputs)[
        is_decoded
    ]


def _logits_in_one_pass(model: Any, inputs: DecoderInputs) -> Tensor:
    logits: Tensor = model(**inputs.others | inputs.masks | {inputs.ids_name: inputs.ids, "use_cache": False}).logits
    return logits


def _gaps(sampler_logits: Tensor, trainer_logits: Tensor) -> Tensor:
    """Return three rows, with a column for each position: a sampled token's mean gap, the KL, and the largest gap."""
    sampler = sampler_logits.double().log_softmax(-1)
    gap = (sampler - trainer_logits.double().log_softmax(-1)).nan_to_num(0)
    chance = sampler.exp()
    return torch.stack(
        [(chance * gap.abs()).sum(-1), (chance * gap).sum(-1), (gap.abs() * (chance > _LIKELY)).amax(-1)]
    )


class _PatchedDecoding:
    """Decodes with every module's input and output put back to the trainer's, so that each difference has one maker.

    A module's own code makes what differs in its output, and in the inputs of its children.
    """

    def __init__(self) -> None:
        self._trainer: dict[tuple[str, str, int], Tensor] = {}  # by module, side and the number of the call
        self._window: AlignTensors | None = None  # None while the trainer runs
        self._calls: Counter[tuple[str, str]] = Counter()
        self._running: list[str] = []
        self._differences: list[tuple[str, Tensor, Tensor]] = []

    def run(self, model: Any, batch: Batch) -> None:
        with self._hooked(model):
            _logits_in_one_pass(model, DecoderInputs.of(model, batch))
            run_cached(model, batch, self._line_up)

    def shares(self) -> dict[str, float]:
        """Return the notable shares of the squared relative differences, with the layers of a stack taken together."""
        errors: dict[str, float] = {}
        for module, expected, found in self._differences:
            error = (found.double() - expected.double()).square().sum() / expected.double().square().sum()
            pattern = re.sub(r"\.\d+(?=\.|$)", ".*", module)
            errors[pattern] = errors.get(pattern, 0.0) + float(error.nan_to_num(0, 0, 0))
        total = sum(errors.values()) or 1.0
        ranked = sorted(errors, key=errors.__getitem__, reverse=True)
        return {module: errors[module] / total for module in ranked if errors[module] >= _NOTABLE_SHARE * total}

    def _line_up(self, window: AlignTensors) -> None:
        self._window = window
        self._calls.clear()

    @contextmanager
    def _hooked(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in model.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(module.register_forward_hook(partial(self._leave, name)))
            yield

    def _enter(self, name: str, _module: nn.Module, inputs: Any) -> None:
        self._patch(name, "input", inputs)
        self._running.append(name)

    def _leave(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        self._patch(name, "output", output)
        self._running.pop()

    def _patch(self, name: str, side: str, values: Any) -> None:
        self._calls[name, side] += 1
        key = (name, side, self._calls[name, side])
        value = next(filter(is_real, tensors_in(values)), None)
        if value is None or not self._running:
            return
        if self._window is None:
            self._trainer[key] = value.clone()
            return
        aligned = self._window(self._trainer[key], value) if key in self._trainer else None
        if aligned and not torch.equal(*aligned):
            self._differences.append((self._running[-1], aligned[0], value.clone()))
            value.copy_(aligned[0])
