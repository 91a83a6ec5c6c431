"""Makes the batches of a vision-language model, with its own processor and chat template."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.models.inputs.data_files import DataExamples, Medium
from numstab_core.models.inputs.multimodal.examples import QUESTIONS, built_in_pictures, given_inputs, without_blank
from numstab_core.models.inputs.multimodal.joint_processor import joint_processor, processed
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import Example, InputOptions, PreparedInputs
from numstab_core.models.inputs.prompts.picture_parts import with_pictures
from numstab_core.models.inputs.text_inputs import TextStyle, context_length, rendered_chats, text_inputs
from numstab_core.models.inputs.vision.pictures import check_room

# The settings by which a processor cuts a picture into tiles. SmolVLM makes 17 of even the smallest picture.
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_LARGER_SIDES = (512, 724, 1024, 1448, 2048, 2896, 4096)  # each has twice the pixels of the last
_WITHOUT_TEMPLATE = (  # the turns one after another
    "{% for message in messages %}{{ message.content + ('' if loop.last else '\n') }}{% endfor %}"
)


def chat_inputs(
    processors: Processors, style: TextStyle, options: InputOptions, data: DataExamples | None
) -> PreparedInputs:
    """The user's pictures and texts, or else built-in ones. Each example with a picture is a batch, and comes first."""
    if options.target:
        raise NumstabError(f"{processors.label} takes no target. Give a conversation that ends with the answer.")
    given = given_inputs(options, data)
    if given.pictures or any(example.pictures for example in given.examples):
        examples = given.examples
        notes = [data.note] if data else []
        if given.pictures:
            pictures, left_out = without_blank(given.pictures)
            prompts = examples or QUESTIONS[: len(pictures)]
            notes += [left_out, "" if examples else "The prompts are built in."]
            examples = [
                with_pictures(prompts[index % len(prompts)], [pictures[index % len(pictures)]])
                for index in range(max(len(prompts), len(pictures)))
            ]
        else:
            without_blank([picture for example in examples for picture in example.pictures])
        return _joined(_given_inputs(processors, style, examples), notes)

    texts = text_inputs(processors, style, options, data)
    if not options.with_built_in_pictures:
        return texts
    if given.examples and not options.with_built_in:
        return _joined([texts, _only_note("None has a picture. To run the vision tower too, add pictures as data.")])
    try:
        drawn = _built_in_inputs(processors, options)
    except NumstabError as error:  # the vision tower then stays idle, which keeps the verdict from being safe
        return _joined([texts, _only_note(f"No picture was run. {error}")])
    if given.examples:
        return _joined([texts, drawn])
    if options.most_built_in:
        return _joined([drawn], [texts.note])
    return _joined([replace(drawn, note=texts.note), replace(texts, note=drawn.note)])


def _only_note(note: str) -> PreparedInputs:
    return PreparedInputs([], [], note)


def _joined(groups: Sequence[PreparedInputs], notes: Sequence[str] = ()) -> PreparedInputs:
    return PreparedInputs(
        batches=[batch for group in groups for batch in group.batches],
        labels=[label for group in groups for label in group.labels],
        note=" ".join(filter(None, dict.fromkeys([*notes, *(group.note for group in groups)]))),
        is_made_up=any(group.is_made_up for group in groups),
    )


def _given_inputs(processors: Processors, style: TextStyle, examples: Sequence[Example]) -> list[PreparedInputs]:
    """The examples that have pictures, and then any others."""
    processor = joint_processor(processors)
    illustrated = [example for example in examples if example.pictures]
    texts, note = _laid_out(processors, processor, illustrated)
    batches = []
    for example, text in zip(illustrated, texts, strict=True):
        batch = _batch(processors, processor, text, [picture.read() for picture in example.pictures], example.origin)
        batches.append(_within_context(processors, batch, example.origin))
        if len(batches) == 1:
            check_room(len(illustrated), sum(tensor.nbytes for tensor in batch.values()))
    groups = [PreparedInputs(batches, [example.label for example in illustrated], note)]
    others = [example for example in examples if not example.pictures]
    if others:
        groups.append(text_inputs(processors, style, InputOptions(), DataExamples(Medium.TEXT, others, "")))
    return groups


def _built_in_inputs(processors: Processors, options: InputOptions) -> PreparedInputs:
    """A question on each drawing, which is not cut into tiles. With an `input_size`, a larger picture follows."""
    processor = joint_processor(processors)
    pictures = built_in_pictures(options.most_built_in)
    examples = [with_pictures(question, [picture]) for question, picture in zip(QUESTIONS, pictures, strict=False)]
    texts, _ = _laid_out(processors, processor, examples)
    untiled = {setting: False for setting in _TILING if hasattr(processor.image_processor, setting)}
    batches = []
    for example, text, picture in zip(examples, texts, pictures, strict=True):
        batch = _batch(processors, processor, text, [picture.read()], example.origin, **untiled)
        batches.append(_within_context(processors, batch, example.origin))
    labels = [example.label for example in examples]
    note = f"{len(batches):,} of them have a drawing, which may hide what a photograph would show."
    if any(getattr(processor.image_processor, setting) for setting in untiled):
        note += " To save time, those were not cut into tiles, as your own pictures are."

    largest, label = batches[0], ""
    for side in _LARGER_SIDES if options.input_size else ():
        batch = _batch(processors, processor, texts[0], [pictures[0].read().resize((side, side))], examples[0].origin)
        if _length(batch) > (options.input_size or 0):
            break
        if _length(batch) > _length(largest):
            largest, label = batch, f"{pictures[0].name}, with {counted(_length(batch), 'token')}"
    if label:
        batches.append(largest)
        labels.append(label)
    return PreparedInputs(batches, labels, note)


def _laid_out(processors: Processors, processor: Any, examples: Sequence[Example]) -> tuple[list[str], str]:
    """Each example's text with a token for each picture, and sentences on what the chat template did."""
    template = processors.joint_settings.get("chat_template") or None
    has_template = bool(template or processors.tokenizer.chat_template)
    picture_token = str(getattr(processor, "image_token", ""))
    texts, note = rendered_chats(processors, examples, template if has_template else _WITHOUT_TEMPLATE, picture_token)
    return texts, note if has_template else ""


def _batch(
    processors: Processors, processor: Any, text: str, pictures: Sequence[Image.Image], origin: str, **options: Any
) -> dict[str, Any]:
    first_token = processors.tokenizer.bos_token
    if first_token and text.startswith(first_token):  # else the tokenizer would add it again
        options["add_special_tokens"] = False
    batch = processed(processor, [text], pictures, origin, **options)
    if processors.picture_token_id not in batch["input_ids"][0].tolist():
        raise NumstabError(
            f"{origin} has no place for its picture in the chat template of {processors.label}. "
            "Put the picture in a turn of the user's, or use the template that came with the model."
        )
    return batch


def _length(batch: dict[str, Any]) -> int:
    return int(batch["input_ids"].shape[1])


def _within_context(processors: Processors, batch: dict[str, Any], origin: str) -> dict[str, Any]:
    limit = context_length(processors)
    if _length(batch) > limit:
        raise NumstabError(
            f"{origin} has {_length(batch):,} tokens with those of its pictures, and the limit for this model is "
            f"{limit:,}. Give fewer or smaller pictures."
        )
    return batch
