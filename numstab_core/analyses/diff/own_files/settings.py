"""Compares the settings that change what a model gives, and whose effect the scored outputs need not show."""

import sys
from typing import Any

from numstab_core.analyses.diff.own_files.comparison import FileComparison
from numstab_core.backends.torch.pairing.cached_decoding import attention_windows
from numstab_core.models.inputs.processors import Processors, has_tokenizer
from numstab_core.models.inputs.text_inputs import context_length
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.tasks.embeddings import text_settings_of
from numstab_core.models.tasks.generation import GenerationTask
from numstab_core.models.tasks.speech import CtcTask
from numstab_core.rules.ports import OtherPart

# The settings of `generate` that change the text even without sampling, each with the value that has no effect.
_GENERATION_SETTINGS = {
    **dict.fromkeys(("eos_token_id", "stop_strings", "decoder_start_token_id", "forced_decoder_ids")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "exponential_decay_length_penalty", "language", "task")),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale", "num_beams"), 1),
}
_SETS_OF_TOKENS = ("eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens")


def compare_settings(reference: LoadedModel, own: Processors, comparison: FileComparison) -> None:
    """Note each setting of the candidate that is not the reference's."""
    processors = reference.task.processors
    pairs = []
    if own.config is not None and processors.config is not None:
        pairs.append((_model_settings(processors), _model_settings(own)))
        _compare_contexts(processors, own, comparison)
    if not comparison.unread and all(side.folder and has_tokenizer(side.folder) for side in (processors, own)):
        pairs.append((_tokenizer_settings(processors, processors), _tokenizer_settings(own, processors)))
    if own.settings("modules.json") and processors.settings("modules.json"):
        pairs.append((_sentence_settings(processors), _sentence_settings(own)))
    for expected, given in pairs:
        _note_differences(expected, given, comparison)
    if isinstance(reference.task, GenerationTask | CtcTask) and not comparison.unread:
        _compare_vocabularies(processors, own, comparison)


def compare_generation(expected: Any, given: Any, comparison: FileComparison) -> None:
    """Note how the settings of `generate` differ. Each side is a config of transformers, or a dict."""
    _note_differences(_generation_settings(expected), _generation_settings(given), comparison)


def _note_differences(expected: dict[str, Any], given: dict[str, Any], comparison: FileComparison) -> None:
    for name, value in given.items():
        if value != expected[name]:
            how = f"it is {_value_text(value)}, and the reference's is {_value_text(expected[name])}"
            comparison.differences.append(OtherPart(name, how, was_run=False))


def _value_text(value: Any) -> str:
    return "not set" if value is None else f"{value!r:.80}"


def _generation_settings(config: Any) -> dict[str, Any]:
    """The settings in such a form that two which do the same are equal."""
    settings = {}
    for name, without_effect in _GENERATION_SETTINGS.items():
        value = config.get(name) if isinstance(config, dict) else getattr(config, name, None)
        if value in (without_effect, [], None):
            value = None
        elif name in _SETS_OF_TOKENS:
            value = sorted(set(value)) if isinstance(value, list | tuple) else [value]
        settings[name] = value
    return settings


def _model_settings(processors: Processors) -> dict[str, Any]:
    """The config's settings that only long inputs, or the user's own code, would show."""
    config = processors.config
    problem_type = getattr(config, "problem_type", None)
    takes_text = hasattr(config.get_text_config(decoder=True), "vocab_size")
    return {
        "problem_type": problem_type if problem_type == "multi_label_classification" else None,
        "attention window": (attention_windows(config) if takes_text else None) or None,
    }


def _compare_contexts(processors: Processors, own: Processors, comparison: FileComparison) -> None:
    """A longer context takes nothing away, so only a shorter one counts."""
    expected, given = (
        getattr(side.config.get_text_config(), "max_position_embeddings", None) for side in (processors, own)
    )
    if expected and given and given < expected:
        _note_differences({"max_position_embeddings": expected}, {"max_position_embeddings": given}, comparison)


def _tokenizer_settings(side: Processors, reference: Processors) -> dict[str, Any]:
    """What a tokenizer does only to a batch of texts, or to a long one. Room beyond the reference's does not count."""
    tokenizer = side.tokenizer
    longest = min(reference.tokenizer.model_max_length, context_length(reference) if reference.config else sys.maxsize)
    return {
        "padding_side": tokenizer.padding_side,
        "truncation_side": tokenizer.truncation_side,
        "model_max_length": min(tokenizer.model_max_length, longest),
        "attention_mask in model_input_names": "attention_mask" in tokenizer.model_input_names,
    }


def _sentence_settings(processors: Processors) -> dict[str, Any]:
    """What sentence-transformers would do to texts and embeddings, and numstab does not."""
    settings = processors.settings("config_sentence_transformers.json") or {}
    prompts = {name: prompt for name, prompt in (settings.get("prompts") or {}).items() if prompt}
    return {
        "do_lower_case": bool(text_settings_of(processors).get("do_lower_case")),
        "prompts": prompts or None,
        "default_prompt_name": settings.get("default_prompt_name"),
        "similarity_fn_name": settings.get("similarity_fn_name") or "cosine",
        "truncate_dim": settings.get("truncate_dim"),
    }


def _compare_vocabularies(processors: Processors, own: Processors, comparison: FileComparison) -> None:
    """Both sides' logits are lined up by id, so each of the reference's ids must stand for the same token."""
    if processors.tokenizer is None or own.tokenizer is None:
        return
    given = {index: token for token, index in own.tokenizer.get_vocab().items()}
    changed = [(index, token) for token, index in processors.tokenizer.get_vocab().items() if given.get(index) != token]
    if changed:
        index, token = min(changed)
        how = f"its token {index:,} is {_value_text(given.get(index))}, and the reference's is {_value_text(token)}"
        comparison.differences.append(OtherPart("vocabulary", how, was_run=False))
