"""Compares all that a GGUF file holds beside its weights with its original's: settings, tokenizer and chat template."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numstab_core.base.damaged import reading_file
from numstab_core.base.errors import NumstabError
from numstab_core.files.readers.gguf_model import GgufMetadata
from numstab_core.models.sources.gguf.settings import CONTEXT, SettingsAsRun, change_text
from numstab_core.models.sources.gguf.text_differences import (
    PLAIN_TEXTS,
    Tokenise,
    stored_differences,
    token_difference,
)
from numstab_core.models.sources.gguf.vocabulary import end_tokens
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.results.skipped import Skipped
from numstab_core.rules.ports import OtherPart

_MOST_INPUTS, _MOST_TOKENS = 64, 1024  # of the original's own, which are tokenised again by the file


@dataclass(frozen=True)
class GgufComparison:
    differences: tuple[OtherPart, ...]
    unread: tuple[Skipped, ...]


def compare_gguf(
    metadata: GgufMetadata, as_run: SettingsAsRun, original: LoadedModel, tokenise: Tokenise, is_emulated: bool
) -> GgufComparison:
    """`is_emulated` says that torch stands in for llama.cpp, so that what numstab does not know has had no effect."""
    differences = list(_setting_differences(as_run))
    unread = []
    if as_run.unknown and is_emulated:
        unread.append(Skipped("The file's settings", f"{as_run.unknown}. Run it with --runtime llama.cpp", unread=1))
    tokenizer = original.task.processors.tokenizer
    if tokenizer is None:
        unread.append(Skipped("The file's tokenizer", "the original has none to compare it with", unread=1))
        return GgufComparison(tuple(differences), tuple(unread))

    ends = end_tokens(tokenizer, getattr(original.module, "generation_config", None))
    with reading_file("The file's vocabulary"):
        found = dict(stored_differences(metadata, tokenizer, ends))
        try:
            if "vocabulary" not in found:
                found["tokenizer"] = token_difference(
                    tokenizer, tokenise, [*PLAIN_TEXTS, *_texts_of(original, tokenizer)]
                )
        except NumstabError as error:
            if not is_emulated:
                raise
            unread.append(Skipped("The file's tokenizer", f"{error}. Run it with --runtime llama.cpp", unread=1))
    differences += [OtherPart(part, how, was_run=False) for part, how in found.items() if how]
    return GgufComparison(tuple(differences), tuple(unread))


def _setting_differences(as_run: SettingsAsRun) -> Iterator[OtherPart]:
    for name, (original, stored) in as_run.changes.items():
        if name != CONTEXT:
            yield OtherPart(*change_text(name, original, stored), was_run=True, grows_with_length=True)
        elif stored < original:  # a longer context takes nothing away
            yield OtherPart(*change_text(name, original, stored), was_run=False)


def _texts_of(original: LoadedModel, tokenizer: Any) -> Iterator[str]:
    """The inputs as text again, which shows how the file treats a chat template's special tokens."""
    for batch in original.batches[:_MOST_INPUTS]:
        if "input_ids" in batch.kwargs:
            yield tokenizer.decode(batch.kwargs["input_ids"][0, :_MOST_TOKENS])
