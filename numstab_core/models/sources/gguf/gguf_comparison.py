"""Compares all that a GGUF file holds beside its weights with its original's: settings, tokenizer and chat template."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from numstab_core.backends.llama_cpp.llama_model import LlamaCppModel
from numstab_core.base.damaged import reading_file
from numstab_core.base.errors import NumstabError
from numstab_core.files.readers.gguf_model import GgufMetadata
from numstab_core.models.sources.gguf.chat_differences import ChatComparison
from numstab_core.models.sources.gguf.settings import CONTEXT, SettingsAsRun, change_text
from numstab_core.models.sources.gguf.text_differences import (
    plain_texts,
    stored_differences,
    texts_with_added_tokens,
    token_difference,
)
from numstab_core.models.sources.gguf.tokenising import tokenise
from numstab_core.models.sources.gguf.vocabulary import end_tokens
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.results.skipped import Skipped
from numstab_core.rules.ports import OtherPart

_USE_THE_RUNTIME = "Run it with --runtime llama.cpp"


@dataclass(frozen=True)
class GgufComparison:
    differences: tuple[OtherPart, ...]
    unread: tuple[Skipped, ...]


def compare_gguf(
    metadata: GgufMetadata, as_run: SettingsAsRun, original: LoadedModel, runtime: LlamaCppModel | None
) -> GgufComparison:
    """Without the `runtime`, numstab stands in for llama.cpp, so what it does not know stays unread."""
    differences = list(_setting_differences(as_run))
    unread = []
    if as_run.unknown and not runtime:
        unread.append(Skipped("The file's metadata", f"{as_run.unknown}. {_USE_THE_RUNTIME}", unread=1))
    tokenizer = original.task.processors.published_tokenizer
    if tokenizer is None:
        unread.append(Skipped("The file's tokenizer", "the original has none to compare it with", unread=1))
        return GgufComparison(tuple(differences), tuple(unread))
    ends = end_tokens(tokenizer, getattr(original.module, "generation_config", None))
    with reading_file("The file's vocabulary"):
        stored = dict(stored_differences(metadata, tokenizer, ends))
        differences += [OtherPart(part, how, was_run=False) for part, how in stored.items()]
        if "vocabulary" not in stored:
            prompts = compare_prompts(metadata, tokenizer, runtime, plain_texts(tokenizer))
            differences += prompts.differences
            unread += prompts.unread
    return GgufComparison(tuple(differences), tuple(unread))


def compare_prompts(
    metadata: GgufMetadata, tokenizer: Any, runtime: LlamaCppModel | None, more_texts: Sequence[str]
) -> GgufComparison:
    """Compare how a file lays conversations out, and how it tokenises those, added tokens and `more_texts`."""
    found, unread = {}, {}
    chats = ChatComparison(metadata, tokenizer)
    texts = [*more_texts, *texts_with_added_tokens(tokenizer), *chats.prompts()]
    if runtime:
        found["tokenizer"] = token_difference(tokenizer, runtime.tokenise, texts)
    else:
        try:
            found["tokenizer"] = token_difference(tokenizer, partial(tokenise, metadata), texts)
        except NumstabError as error:
            unread["The file's tokenizer"] = f"{error}. {_USE_THE_RUNTIME}"
    found["chat template"] = chats.by_jinja()
    if runtime and not found["chat template"]:
        try:
            found["chat template in llama.cpp"] = chats.in_llama_cpp(runtime)
        except NumstabError as error:
            unread["The file's chat template in llama.cpp"] = str(error)
    return GgufComparison(
        differences=tuple(OtherPart(part, how, was_run=False) for part, how in found.items() if how),
        unread=tuple(Skipped(name, why, unread=1) for name, why in unread.items()),
    )


def _setting_differences(as_run: SettingsAsRun) -> Iterator[OtherPart]:
    for name, (original, stored) in as_run.changes.items():
        if name != CONTEXT:
            yield OtherPart(*change_text(name, original, stored), was_run=True, may_matter_elsewhere=True)
        elif stored < original:  # a longer context takes nothing away
            yield OtherPart(*change_text(name, original, stored), was_run=False)
