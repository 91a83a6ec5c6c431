"""Gathers the pictures and the texts for a model that takes both, from the user or from the built-in ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from numstab_core.models.inputs.data_files import DataExamples
from numstab_core.models.inputs.prompt import Example, InputOptions, Picture, blank_note
from numstab_core.models.inputs.prompts.picture_parts import picture_in
from numstab_core.models.inputs.text_inputs import given_examples
from numstab_core.models.inputs.vision.drawings import drawings
from numstab_core.models.inputs.vision.picture_files import is_one_colour

# One for each built-in drawing, in their order. They suit any picture, and have an answer's worth of tokens to score.
QUESTIONS = tuple(
    Example(question, origin="A built-in picture")
    for question in (
        "Describe this picture in detail. What does any sign in it say, and what time of day might it be?",
        "What shapes and colours do you see here, and how might this picture have been made?",
        "Is this a photograph or a painting? Give two reasons for your answer, in one sentence each.",
        "Read all the text in this picture, line by line, and then say what it is about.",
        "What can you make out in this picture? List each object, from the left to the right.",
        "What material or surface does this show? Answer in JSON, with the keys name and confidence.",
        "How many separate things are there in this picture? Count them row by row, and give the total.",
        "Décris cette image en une phrase, puis dis-moi quel temps il fait.",
    )
)
# Two for each built-in drawing.
CAPTIONS = (
    "a house with a clock beside a red stop sign",
    "a drawing of a street",
    "the Mandelbrot set in orange and blue",
    "a fractal",
    "colourful clouds of smoke",
    "an abstract painting",
    "a page of black text on white paper",
    "a screenshot of a document",
    "a dark street at night",
    "an underexposed photo of a house",
    "a close-up of gravel",
    "noise on a television screen",
    "a black and white chessboard",
    "a pattern of 64 squares",
    "a bright, overexposed sky",
    "a pale pastel gradient",
)


@dataclass(frozen=True)
class GivenInputs:
    """What the user gave to a model that takes pictures and text."""

    examples: list[Example]  # texts and conversations, which may hold pictures
    pictures: list[Picture]  # that came without a text


def given_inputs(options: InputOptions, data: DataExamples | None) -> GivenInputs:
    files = data.files if data else []
    if options.image:
        files = [Path(options.image).expanduser()]
    from_data = [example for example in data.examples if not example.file] if data else []
    return GivenInputs(from_data or given_examples(options, None), [picture_in(file) for file in files])


def built_in_pictures(most: int | None) -> list[Picture]:
    return [Picture(name, drawing.copy) for name, drawing in islice(drawings(), most)]


def without_blank(pictures: Sequence[Picture]) -> tuple[list[Picture], str]:
    """The pictures that show something, and a sentence on the others. Raises NumstabError if all are blank."""
    shown, blank = [], []
    for picture in pictures:
        if is_one_colour(picture.read()):
            blank.append(picture.name or "a data: URL")
        else:
            shown.append(picture)
    return shown, blank_note(blank, len(shown), "all of one colour").strip()
