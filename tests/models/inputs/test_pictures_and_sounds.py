"""Pictures and sounds are read as a person would see and hear them, and a blank one is no evidence."""

import struct
import zlib

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import numstab_core as ns
from numstab_core.models.inputs.data_files import Medium, read_data
from numstab_core.models.inputs.pretrained_inputs import prepared_inputs
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.inputs.text_inputs import TextStyle

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
TONE = np.sin(np.arange(32_000) / 9) / 2 + np.random.default_rng(0).normal(0, 0.02, 32_000)


def read(path, medium):
    """With processors that change nothing."""
    processors = Processors(label="It")
    processors.image_processor = transformers.ViTImageProcessor(do_resize=False, do_rescale=False, do_normalize=False)
    processors.feature_extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    return prepared_inputs(medium, processors, TextStyle(), InputOptions(), read_data(path, medium, "It"))


def pixels_of(picture, path):
    picture.save(path)
    return read(path, Medium.PICTURES).batches[0]["pixel_values"][0, 0].numpy()


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_sensors_data_in_a_16_bit_file_fills_the_range(tmp_path, name, bits):
    np.testing.assert_equal(pixels_of(Image.fromarray(RAMP.astype(np.uint16) << (bits - 8)), tmp_path / name), RAMP)


def test_12_bit_colour_is_refused_and_not_read_as_black(tmp_path):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.repeat(RAMP.astype(int) << 4, 3, 1))
    chunks = b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    with pytest.raises(ns.NumstabError, match="12 bits or fewer"):
        read(tmp_path / "a.png", Medium.PICTURES)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize(("ink", "expected"), [("black", 255 - RAMP), ("white", RAMP)])
def test_ink_on_a_transparent_ground_shows(tmp_path, mode, ink, expected):
    picture = Image.new(mode, (16, 16), ink)
    picture.putalpha(Image.fromarray(RAMP))
    np.testing.assert_equal(pixels_of(picture, tmp_path / "a.png"), expected)


def test_stereo_in_opposite_phase_is_heard(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([TONE, -TONE], 1), 16_000, "FLOAT")
    np.testing.assert_allclose(read(tmp_path / "a.wav", Medium.SOUND).batches[0]["input_values"][0], TONE, atol=1e-6)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3", "a.rf64.wav"])
def test_a_recording_that_was_cut_off_is_refused(tmp_path, name):
    soundfile.write(path := tmp_path / name, np.tile(TONE, 5), 16_000, format="RF64" if "rf64" in name else None)
    assert read(path, Medium.SOUND).batches[0]["input_values"].shape == (1, 160_000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ns.NumstabError, match=f"{name} (is cut off|cannot be read)"):
        read(path, Medium.SOUND)


def test_a_wav_that_was_written_to_a_pipe_is_not_cut_off(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", TONE, 16_000)
    content = path.read_bytes()
    path.write_bytes(content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:])
    assert read(path, Medium.SOUND).batches[0]["input_values"].shape == (1, len(TONE))


@pytest.mark.parametrize("level", [0, 100])
@pytest.mark.parametrize("medium", [Medium.PICTURES, Medium.SOUND])
def test_blank_inputs_are_left_out_and_refused_if_there_is_nothing_else(tmp_path, medium, level):
    def write(name, is_blank):
        if medium is Medium.PICTURES:
            Image.fromarray(np.full_like(RAMP, level) if is_blank else RAMP).save(tmp_path / f"{name}.png")
        else:
            soundfile.write(tmp_path / f"{name}.wav", np.full_like(TONE, level / 255) if is_blank else TONE, 44_100)

    write("blank", is_blank=True)
    with pytest.raises(ns.NumstabError, match=r"blank\.\w+ is .*says nothing about a model"):
        read(tmp_path, medium)
    write("real", is_blank=False)
    inputs = read(tmp_path, medium)
    assert ([label[:4] for label in inputs.labels], "blank." in inputs.note) == (["real"], True)


def test_arrays_of_zeros_are_no_evidence(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((4, 8), np.float32))
    with pytest.raises(ns.NumstabError, match="is all zeros"):
        ns.trace(torch.nn.Linear(8, 2), data=tmp_path)


def test_a_hot_pixel_darkens_no_picture_and_a_thermal_one_is_stretched(tmp_path):
    ramp = np.tile(RAMP, (8, 8))
    hot = ramp.astype(np.uint16)
    hot[-1, -1] = 65_535
    for values in (hot, ramp.astype(np.uint16) + 29_440):
        np.testing.assert_equal(pixels_of(Image.fromarray(values), tmp_path / "a.png"), ramp)
