"""Inputs for Piper's en_US-ljspeech-medium: sentences of our own in IPA, with its noise scales at zero."""
# ruff: noqa: RUF001

import json
from pathlib import Path

import numpy as np

from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.reading import read_graph
from numstab_core.backends.torch.workload import Batch
from tests.analyses.onnx.building import sqnr

REPOSITORY, FILE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = (
    "ðə wˈɛðɚɹ ɪz nˈaɪs tədˈeɪ.",
    "plˈiːz klˈoʊz ðə wˈɪndoʊ.",
    "hˈaʊ mˈɛni bˈɪts duː wiː nˈiːd?",
    "smˈɔːl ˈɛɹɚz kæn ˈæd ˈʌp.",
    "ðə tɹˈeɪn wʌz lˈeɪt ɐɡˈɛn.",
    "ʃiː kˈɛpt ðə lˈɛɾɚɹ ɪn ɐ dɹˈɔːɹ.",
    "tˈɜːn lˈɛft æt ðə nˈɛkst bɹˈɪdʒ.",
    "ɪt ɹˈeɪnd fɔːɹ θɹˈiː dˈeɪz.",
    "hˈuː lˈɛft ðə lˈaɪt ˈɑːn?",
    "ðə ɹˈɪvɚ nˈɛvɚ fɹˈiːzɪz.",
    "aɪ wʊd lˈaɪk tˈuː kˈɔfiz, plˈiːz.",
    "wˈɜːk stˈɑːɹts ɪn mˈeɪ.",
    "ðə mˈɑːɹkɪt ˈoʊpənz æt sˈɛvən.",
    "hiː ʃˈʊk hɪz hˈɛd ænd wˈɛnt hˈoʊm.",
    "ɡˈʊd mˈɔːɹnɪŋ, ˈɛvɹɪwˌʌn.",
    "ðˈɪs kˈɛɾəl ɡˈɛts tˈuː hˈɑːt.",
    "kæn juː hˈɪɹ miː nˈaʊ?",
    "ðə lˈæmp ɹˈʌnz baɪ ɪtsˈɛlf sˈɪns ðə kˈiːpɚ lˈɛft.",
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


def each_sqnr(original, converted, batches):
    """The SQNR of a converted file in true fp16 on each batch. It is NaN where the sound has another length."""
    reference, candidate = (OnnxModel(read_graph(path, path.name)) for path in (original, converted))
    batches = [Batch((), batch) for batch in batches]
    runs = reference.run(batches), candidate.under(candidate.own_precision()).run(batches)
    sounds = ([execution.outputs[0]["output"].numpy() for execution in run] for run in runs)
    return [sqnr(old, new) if old.shape == new.shape else np.nan for old, new in zip(*sounds, strict=True)]
