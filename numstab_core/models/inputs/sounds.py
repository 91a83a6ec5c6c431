"""From sound files to a speech model's features.

The built-in clips in `speech` are sentences of our own, spoken by the eSpeak NG synthesiser.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.base.extras import import_extra
from numstab_core.models.inputs.data_files import DataExamples
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs, blank_note

SOUND_INPUTS = ("input_values", "input_features")
MOST_HOURS = 2
_PIECE_SECONDS = 30  # Whisper hears no more at once, and other models' pipelines cut about there
_SILENCE = 2.0**-15  # the standard deviation of one step of 16 bits, which a silent recording's dither stays under
_UNKNOWN_LENGTH = 2**31 - 2**16  # or more bytes, which is what a program claims when it writes to a pipe
_UNKNOWN_FRAMES = 2**62
_ESTIMATE_ERROR = 0.02  # of the length that libsndfile gives for an MP3 file which does not state one
_MARKS_OF_A_CUT = ("lacks an end-of-stream", "does not match value from 'ds64'")  # for Ogg, and for RF64
_CLAIMED_BYTES = re.compile(r"(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)")  # in libsndfile's log


def sound_inputs(processors: Processors, options: InputOptions, data: DataExamples | None) -> PreparedInputs:
    if options.texts or options.target or options.image:
        raise NumstabError(f"{processors.label} takes sound. Give a file or a folder of it as data.")
    built_in = sorted(Path(__file__).with_name("speech").glob("*.ogg"))[: options.most_built_in]
    extractor, batches, labels, seconds = processors.feature_extractor, [], [], 0.0
    rate, silent = extractor.sampling_rate, []
    for file in data.files if data else built_in:
        samples = _samples(file, rate, MOST_HOURS * 3600 - seconds)
        seconds += len(samples) / rate
        pieces = np.array_split(samples, -(-len(samples) // (_PIECE_SECONDS * rate)))
        for number, piece in enumerate(pieces, 1):
            label = file.name if len(pieces) == 1 else f"{file.name}, part {number}"
            if piece.std() <= _SILENCE:
                silent.append(label)
            else:
                batches.append(dict(extractor(piece, sampling_rate=rate, return_tensors="pt")))
                labels.append(label)
    if options.input_size:
        batches.append(_speech_of_length(processors, built_in, options.input_size))
        labels.append(f"the built-in clips in one, for {options.input_size:,} seconds")
    note = "The inputs are built-in clips of a synthetic voice, which may hide what recordings would show."
    return PreparedInputs(batches, labels, (data.note if data else note) + blank_note(silent, len(batches), "silent"))


def _speech_of_length(processors: Processors, clips: list[Path], seconds: int) -> dict[str, Any]:
    """The clips one after another, and round again, as one input."""
    extractor = processors.feature_extractor
    limit = getattr(extractor, "chunk_length", None) or MOST_HOURS * 3600
    if seconds > limit:
        raise NumstabError(f"input_size is {seconds:,} seconds, and the limit for this model is {limit:,}.")
    rate = extractor.sampling_rate
    speech = np.concatenate([_samples(clip, rate, most_seconds=_PIECE_SECONDS) for clip in clips])
    return dict(extractor(np.resize(speech, seconds * rate), sampling_rate=rate, return_tensors="pt"))


def _samples(file: Path, rate: int, most_seconds: float) -> NDArray[Any]:
    soundfile, soxr = (import_extra(name, "audio", "Reading sound") for name in ("soundfile", "soxr"))
    try:
        header = soundfile.info(file)
        if header.frames >= _UNKNOWN_FRAMES:
            raise NumstabError(f"{file.name} does not say how long it is, as if written to a pipe. Save it again.")
        if header.duration > most_seconds:
            raise NumstabError(f"With {file.name}, the sound passes {MOST_HOURS} hours, which is the limit.")
        samples, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise NumstabError(f"{file.name} cannot be read as sound: {error.error_string}") from error
    if len(samples) < (1 - _ESTIMATE_ERROR) * header.frames or _is_cut_off(header.extra_info):
        raise NumstabError(f"{file.name} is cut off: it ends before its header says. Copy or download it again.")
    if len(samples) < own_rate / 10:
        raise NumstabError(f"{file.name} is shorter than a tenth of a second.")
    if not np.isfinite(samples).all():
        raise NumstabError(f"{file.name} has samples that are NaN or infinite.")
    mono = _mono(samples)
    if mono.std() <= _SILENCE:  # a constant level would ring at both ends if it were resampled, and pass for sound
        mono = np.zeros_like(mono)
    return np.asarray(soxr.resample(mono, own_rate, rate))


def _is_cut_off(log: str) -> bool:
    """libsndfile reads what there is of a file that was cut off, and says so only in its log."""
    claim = _CLAIMED_BYTES.search(log)
    return bool(claim and int(claim[2]) + 1 < int(claim[1]) < _UNKNOWN_LENGTH) or any(
        mark in log for mark in _MARKS_OF_A_CUT
    )


def _mono(samples: NDArray[Any]) -> NDArray[Any]:
    """Mix the channels, which are the columns. One that is in opposite phase to the loudest is turned over first."""
    centred = samples - samples.mean(0)
    products = centred.T @ centred
    powers, loudest = products.diagonal(), products.diagonal().argmax()
    is_opposite = products[loudest] < -0.5 * np.sqrt(powers * powers[loudest])  # a correlation below -0.5
    return np.asarray(np.where(is_opposite, -samples, samples).mean(1))
