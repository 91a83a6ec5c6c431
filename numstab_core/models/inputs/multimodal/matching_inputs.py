"""Makes the batches of a model that matches pictures with texts, as CLIP does."""

import math
from collections.abc import Sequence
from typing import TypeVar

from numstab_core.base.errors import NumstabError
from numstab_core.models.inputs.built_in_texts import TEXTS
from numstab_core.models.inputs.data_files import DataExamples
from numstab_core.models.inputs.multimodal.examples import CAPTIONS, built_in_pictures, given_inputs, without_blank
from numstab_core.models.inputs.multimodal.joint_processor import joint_processor, processed
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import Example, InputOptions, Picture, PreparedInputs, blank_note
from numstab_core.models.inputs.text_inputs import context_length, is_blank
from numstab_core.models.inputs.vision.pictures import check_room

Item = TypeVar("Item")

# In a batch, if there are so many. Its logits choose among them.
_FEWEST_PICTURES = 2
_FEWEST_TEXTS = 8
_MOST_TEXTS = 32
_MOST_CHARACTERS = 10_000  # of a text, which is far more than such a model has positions for


def matching_inputs(processors: Processors, options: InputOptions, data: DataExamples | None) -> PreparedInputs:
    """Batches of a few pictures and a few texts. The built-in ones stand in for whichever the user has not given."""
    if options.target:
        raise NumstabError(f"{processors.label} takes no target, only pictures and texts.")
    if options.input_size:
        raise NumstabError(f"{processors.label} fits every input to one size, so it has no use for input_size.")
    try:
        processor = joint_processor(processors)
    except NumstabError as error:
        kind = (processors.config.architectures or ["model like CLIP"])[0]
        raise NumstabError(
            f"numstab cannot make the inputs of a {kind}. {error} Or give an .npz file as data."
        ) from error
    given = given_inputs(options, data)
    named = (picture for example in given.examples for picture in example.pictures)
    distinct = {picture.file or id(picture): picture for picture in (*given.pictures, *named)}
    pictures, blank_pictures = without_blank(list(distinct.values()))
    texts, blank_texts = _known_texts(processors, given.examples)
    notes = [data.note if data else "", blank_pictures, blank_texts]
    if not pictures:
        pictures = built_in_pictures(options.most_built_in)
        notes.append("The pictures are built-in drawings, which may hide what photographs would show.")
    if not texts or options.with_built_in:
        notes.append("Built-in texts follow your own." if texts else "The texts are built in; your own would say more.")
        texts += (*CAPTIONS, *TEXTS)

    limit = min(context_length(processors), processors.tokenizer.model_max_length)
    # SigLIP reads a text's vector from the last position, and was trained with every text padded up to that.
    padding = "max_length" if processors.config.model_type.startswith("siglip") else "longest"
    count = max(len(pictures) // _FEWEST_PICTURES, math.ceil(len(texts) / _MOST_TEXTS))
    batches, labels = [], []
    for index in range(count):
        group: list[Picture] = _share(pictures, index, count, _FEWEST_PICTURES)
        label = " and ".join(picture.name or "a data: URL" for picture in group)
        captions = _share(texts, index, count, _FEWEST_TEXTS)
        read = [picture.read() for picture in group]
        batches.append(processed(processor, captions, read, label, padding=padding, truncation=True, max_length=limit))
        labels.append(label)
        if index == 0:
            check_room(len(pictures), batches[0]["pixel_values"].nbytes * count // len(pictures))
    if given.examples and any(len(ids) > limit for ids in processors.tokenizer(texts, verbose=False)["input_ids"]):
        notes.append(f"Texts are cut at {limit:,} tokens, which is all that the model takes.")
    return PreparedInputs(batches, labels, " ".join(filter(None, notes)))


def _known_texts(processors: Processors, examples: Sequence[Example]) -> tuple[list[str], str]:
    """The distinct texts of which the tokenizer knows something, and a sentence on the others."""
    texts, blank = [], []
    for example in examples:
        if is_blank(processors.tokenizer, example):
            blank.append(example.origin)
        else:
            texts += [message["content"][:_MOST_CHARACTERS] for message in example.as_messages if message["content"]]
    note = blank_note(blank, len(texts), "only characters that the model's tokenizer does not know")
    return list(dict.fromkeys(texts)), note.strip()


def _share(items: Sequence[Item], index: int, count: int, fewest: int) -> list[Item]:
    """One of `count` runs that cover the items between them. They overlap where one would be shorter than `fewest`."""
    start, stop = index * len(items) // count, (index + 1) * len(items) // count
    length = max(stop - start, min(fewest, len(items)))
    return [items[(start + step) % len(items)] for step in range(length)]
