"""Inputs for Piper's en_US-ljspeech-medium: sentences of our own in IPA, with its noise scales at zero."""

import json
from pathlib import Path

import numpy as np

REPOSITORY, FILE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = (
    "ðə wˈɛðɚɹ ɪz nˈaɪs tədˈeɪ.",  # noqa: RUF001
    "plˈiːz klˈoʊz ðə wˈɪndoʊ.",  # noqa: RUF001
    "hˈaʊ mˈɛni bˈɪts duː wiː nˈiːd?",  # noqa: RUF001
    "smˈɔːl ˈɛɹɚz kæn ˈæd ˈʌp.",  # noqa: RUF001
)


def spoken(model):
    """One batch for each sentence. `model` is the .onnx file, which has its .json beside it."""
    known = json.loads(Path(f"{model}.json").read_bytes())["phoneme_id_map"]
    ids = (
        [number for sound in f"^{text}" for number in (*known[sound], *known["_"])] + known["$"] for text in SENTENCES
    )
    return [
        {"input": np.int64([own]), "input_lengths": np.int64([len(own)]), "scales": np.float32([0, 1, 0])}
        for own in ids
    ]
