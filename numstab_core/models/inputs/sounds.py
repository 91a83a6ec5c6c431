"""From sound files to a speech model's features.

The built-in clips in `speech` are sentences of our own, spoken by the eSpeak NG synthesiser.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.base.extras import extra_library
from numstab_core.models.inputs.companions import Companions
from numstab_core.models.inputs.data import Data
from numstab_core.models.inputs.prompt import Inputs, Prompt

SOUND_INPUTS = ("input_values", "input_features")
MOST_HOURS = 2
_PIECE_SECONDS = 30  # Whisper hears no more at once, and other models' pipelines cut about there


def sound_inputs(companions: Companions, prompt: Prompt, data: Data | None) -> Inputs:
    if prompt.texts or prompt.target or prompt.image:
        raise NumstabError(f"{companions.label} takes sound. Give a file or a folder of it as data.")
    built_in = sorted(Path(__file__).with_name("speech").glob("*.ogg"))[: prompt.most_built_in]
    extractor, batches, labels, seconds = companions.feature_extractor, [], [], 0.0
    rate = extractor.sampling_rate
    for file in [example.file for example in data.examples if example.file] if data else built_in:
        samples = _samples(file, rate, MOST_HOURS * 3600 - seconds)
        seconds += len(samples) / rate
        pieces = np.array_split(samples, -(-len(samples) // (_PIECE_SECONDS * rate)))
        batches += [dict(extractor(piece, sampling_rate=rate, return_tensors="pt")) for piece in pieces]
        labels += [file.name + f", part {number + 1}" * (len(pieces) > 1) for number in range(len(pieces))]
    note = "The inputs are built-in clips of a synthetic voice, which may hide what recordings would show."
    return Inputs(batches, labels, data.note if data else note)


def _samples(file: Path, rate: int, most_seconds: float) -> NDArray[Any]:
    soundfile, soxr = (extra_library(name, "audio", "Reading sound") for name in ("soundfile", "soxr"))
    try:
        if soundfile.info(file).duration > most_seconds:
            raise NumstabError(f"With {file.name}, the sound passes {MOST_HOURS} hours, which is the limit.")
        samples, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise NumstabError(f"{file.name} cannot be read as sound: {error.error_string}") from error
    if len(samples) < own_rate / 10:
        raise NumstabError(f"{file.name} is shorter than a tenth of a second.")
    return np.asarray(soxr.resample(samples.mean(1), own_rate, rate))
