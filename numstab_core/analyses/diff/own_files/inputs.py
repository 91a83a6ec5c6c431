"""Makes the reference's examples again with the candidate's own tokenizer, chat template or processor."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from numstab_core.analyses.diff.own_files.comparison import FileComparison
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.models.inputs.data_files import Medium
from numstab_core.models.inputs.pretrained_inputs import inputs_for, prepared_inputs
from numstab_core.models.inputs.processors import Processors, has_tokenizer
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs
from numstab_core.models.inputs.text_inputs import TextStyle
from numstab_core.models.sources.hugging_face.pretrained import explaining
from numstab_core.models.sources.loaded_model import LoadedModel, batches_of
from numstab_core.models.tasks.embeddings import text_settings_of
from numstab_core.results.skipped import Skipped
from numstab_core.rules.ports import OtherPart

_PARTS = {Medium.TEXT: "tokenizer", Medium.PICTURES: "image processor", Medium.SOUND: "audio processor"}
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
_MOST_PROBES = 8  # built-in inputs on which two processors are compared, where the user's show no difference


class _Swap(NamedTuple):
    """The reference's way to make inputs, with this part and all the earlier ones taken from the candidate."""

    part: str
    processors: Processors
    style: TextStyle


def own_batches(reference: LoadedModel, own: Processors, comparison: FileComparison) -> Sequence[Batch]:
    """The reference's batches as the candidate's files make them. What differs is noted in `comparison`."""
    batches: Sequence[Batch] = reference.batches
    reference_media, own_media = _media_of(reference.task.processors), _media_of(own)
    comparison.borrowed += [_PARTS[medium] for medium in reference_media if medium not in own_media]
    for medium in own_media:
        if medium not in reference_media:
            comparison.unused.append(_PARTS[medium])
            continue
        try:
            with explaining("it cannot be used"):
                batches = _compared(reference, own, medium, comparison) or batches
        except NumstabError as error:
            comparison.unread.append(Skipped(f"The candidate's {_PARTS[medium]}", str(error).rstrip("."), unread=1))
    return batches


def _media_of(processors: Processors) -> list[Medium]:
    """What a model has files to prepare."""
    media = [Medium.TEXT] if processors.folder and has_tokenizer(processors.folder) else []
    settings = _processor_settings(processors)
    if settings:
        is_for_sound = "sampling_rate" in settings or "feature_extractor" in settings
        media.append(Medium.SOUND if is_for_sound else Medium.PICTURES)
    return media


def _processor_settings(processors: Processors) -> dict[str, Any]:
    """All that decides how a model's pictures or sounds are prepared. A timm model has that in its config."""
    in_config = getattr(processors.config, "pretrained_cfg", None)
    in_files = (processors.settings(name) for name in _PROCESSOR_FILES)
    return {key: value for settings in (in_config, *in_files) for key, value in (settings or {}).items()}


def _compared(
    reference: LoadedModel, own: Processors, medium: Medium, comparison: FileComparison
) -> Sequence[Batch] | None:
    """Compare the parts for one medium. Returns the candidate's batches, if those are not the reference's."""
    processors = reference.task.processors
    if medium is not Medium.TEXT and _processor_settings(own) == _processor_settings(processors):
        return None
    swaps = _swaps(processors, own, medium, reference.input_style)
    options = reference.input_options
    if options is not None and not options.is_ready_made:

        def remade(swap: _Swap) -> Sequence[Batch]:
            return _remade(reference, swap, options)

        batches = remade(swaps[-1])
        if _difference(reference.batches, batches):
            differences = _parts_that_differ(reference.batches, swaps, remade)
            can_be_paired = len(batches) == len(reference.batches)
            comparison.differences += [OtherPart(part, how, was_run=can_be_paired) for part, how in differences]
            return batches if can_be_paired else None

    # The inputs may be tensors, or too plain to show a difference.
    def built_in(swap: _Swap) -> Sequence[Batch]:
        probes = InputOptions(most_built_in=None if medium is Medium.TEXT else _MOST_PROBES, with_long_text=False)
        return batches_of(prepared_inputs(medium, swap.processors, swap.style, probes, None).batches)

    if medium is Medium.TEXT and not any("input_ids" in batch.kwargs or batch.args for batch in reference.batches):
        return None  # the tokenizer only reads the output, as a speech model's does
    same_cut = [swap._replace(style=reference.input_style) for swap in swaps]
    expected = built_in(_Swap("", processors, reference.input_style))
    if _difference(expected, built_in(same_cut[-1])):
        for part, how in _parts_that_differ(expected, same_cut, built_in):
            comparison.differences.append(OtherPart(part, f"of the built-in inputs, {how}", was_run=False))
    cut_at, own_cut_at = reference.input_style.cut_at, swaps[-1].style.cut_at
    if own_cut_at != cut_at:
        how = f"it cuts texts at {own_cut_at} tokens, and the reference at {cut_at or 'its context'}"
        comparison.differences.append(OtherPart("max_seq_length", how, was_run=False))
    return None


def _swaps(processors: Processors, own: Processors, medium: Medium, style: TextStyle) -> list[_Swap]:
    """The steps from the reference's parts to the candidate's.

    The config stays the reference's, since that decides which built-in inputs there are, and how long.
    """
    swapped = copy.copy(processors)
    if medium is Medium.PICTURES:
        swapped.image_processor = own.image_processor
        swapped.joint_settings = own.joint_settings or processors.joint_settings
        return [_Swap(_PARTS[medium], swapped, style)]
    if medium is Medium.SOUND:
        swapped.feature_extractor = own.feature_extractor
        return [_Swap(_PARTS[medium], swapped, style)]
    swapped.tokenizer = own.tokenizer
    swaps = [_Swap(_PARTS[medium], swapped, style)]
    if own.tokenizer.chat_template != processors.tokenizer.chat_template:
        before = copy.copy(processors)
        before.tokenizer = copy.deepcopy(own.tokenizer)
        before.tokenizer.chat_template = processors.tokenizer.chat_template
        swaps = [_Swap(_PARTS[medium], before, style), _Swap("chat template", swapped, style)]
    cut_at = text_settings_of(own).get("max_seq_length")
    if text_settings_of(processors) and cut_at not in (None, style.cut_at):
        swaps.append(_Swap("max_seq_length", swapped, replace(style, cut_at=cut_at)))
    return swaps


def _remade(reference: LoadedModel, swap: _Swap, options: InputOptions) -> Sequence[Batch]:
    """The reference's batches, made with other parts. Labels that the reference wrote for itself stay."""
    inputs: PreparedInputs
    if reference.executable.is_graph:
        from numstab_core.models.sources import onnx_models  # it needs the onnx extra

        inputs = onnx_models.inputs_for(reference.executable, swap.processors, swap.style, options)
    else:
        inputs = inputs_for(reference.module, swap.processors, swap.style, options)
    batches = batches_of(inputs.batches)
    if len(batches) == len(reference.batches):
        for batch, original in zip(batches, reference.batches, strict=True):
            if "labels" in original.kwargs:
                batch.kwargs.setdefault("labels", original.kwargs["labels"])
    return batches


def _parts_that_differ(
    expected: Sequence[Batch], swaps: Sequence[_Swap], make: Callable[[_Swap], Sequence[Batch]]
) -> Iterator[tuple[str, str]]:
    """Take the candidate's parts one by one. Yields each that changes the batches, and how it does."""
    for swap in swaps:
        batches = make(swap)
        how = _difference(expected, batches)
        if how:
            yield swap.part, how
        expected = batches


def _difference(expected: Sequence[Batch], given: Sequence[Batch]) -> str:
    """A clause on how many of the batches differ, and how the first does. It is empty if none does."""
    if len(given) != len(expected):
        return f"it makes {counted(len(given), 'input')} of the examples, and the reference's makes {len(expected):,}"
    clauses = [_batch_difference(*pair) for pair in zip(expected, given, strict=True)]
    differing = [(number, clause) for number, clause in enumerate(clauses, 1) if clause]
    if not differing:
        return ""
    number, clause = differing[0]
    return f"it changes {len(differing):,} of {len(clauses):,}, and for input {number:,} gives {clause}"


def _batch_difference(expected: Batch, given: Batch) -> str:
    for name in expected.kwargs | given.kwargs:
        reference_value, value = expected.kwargs.get(name), given.kwargs.get(name)
        if reference_value is None or value is None:
            present = value if reference_value is None else reference_value
            if name == "token_type_ids" and not torch.as_tensor(present).any():  # zeros are what a model assumes
                continue
            return f"no {name}" if value is None else f"{name}, which the reference lacks"
        if not isinstance(value, torch.Tensor):
            continue
        if value.shape != reference_value.shape:
            if name == "input_ids":
                return f"{counted(value.shape[-1], 'token')} for the reference's {reference_value.shape[-1]:,}"
            return f"{name} of {list(value.shape)} for the reference's {list(reference_value.shape)}"
        if not torch.allclose(value, reference_value.to(value.dtype), rtol=0, atol=0, equal_nan=True):
            return f"other {name}"
    return ""
