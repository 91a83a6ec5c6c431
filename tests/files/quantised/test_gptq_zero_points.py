"""GPTQ's first version stores zero points less one, and its writers do not agree on how."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions
from tests.files.reading import assert_any_range_reads, read

# The zero points of 32 outputs, by bits. Those of 0 are where the writers differ.
ZEROS = {
    bits: [(5 * output * output + 3 * output) // 2 % min(2**bits, 11) for output in range(32)] for bits in (2, 3, 4, 8)
}
MIDDLE = {bits: [2 ** (bits - 1)] * 32 for bits in ZEROS}

# The words that the writers' own functions make of them.
BY_WORD = {
    2: "257b257b 257b257b",
    3: "201d1e3c d517189c f409b266",
    4: "ff31412f 1412f066 2f065ff3 65ff3141",
    8: "040102ff ffff0301 ff000606 01040103 05ffff03 02ff0006 03010401 0605ffff",
}  # GPTQModel 2.2.0
WITHOUT_0 = {
    2: "25802580 25802580",
    3: "038ad518 d518189c 189c038a",
    4: "00314130 14130066 30066003 66003141",
    8: "04010300 00000301 00000606 01040103 06000003 03000006 03010401 06060000",
}  # AutoRound 0.16.0
BY_FIELD_3 = "3b8ad51f d51f189c 189c3b8a"  # GPTQModel 7.7.0
MIDDLE_BY_FIELD_3 = "db6db6db b6db6db6 6db6db6d"  # GPTQModel 7.7.0
MIDDLE_BY_WORD_3 = "00000000 b6db6db7 49249249"  # GPTQModel 2.2.0
EIGHT_BITS_AS_FOUR = "f3f0f2ef efeef2f1 eeeff5f6 f0f3f0f3 f5efeef3 f2eeeff6 f2f0f3f1 f5f5efef"  # GPTQModel 7.3.1


def gptqmodel(version):
    return {"meta": {"quantizer": [f"gptqmodel:{version}"]}}


def saved(folder, words, bits, **settings):
    """A layer whose codes are 0 and whose scales are -1, so that each weight is its output's zero point."""
    tensors = {
        "fc.qweight": np.zeros((2 * bits, 32), np.int32),
        "fc.qzeros": np.array([[int(word, 16) for word in words.split()]] * 2, np.uint32).view(np.int32),
        "fc.scales": np.full((2, 32), -1, np.float16),
    }
    save_file(tensors, folder / "model.safetensors")
    config = {"quant_method": "gptq", "bits": settings.pop("model_bits", bits), "group_size": 32, "sym": False}
    (folder / "config.json").write_text(json.dumps({"quantization_config": config | settings}))
    return folder


def assert_zero_points(folder, expected, *, assumed=False):
    weight = np.repeat(np.array(expected, np.float32)[:, None], 64, axis=1)
    np.testing.assert_array_equal(read(folder)[0]["fc.weight"], weight)
    assert_any_range_reads(folder, "fc.weight", weight)
    assert ("as AutoGPTQ reads them" in " ".join(open_source(folder, ReadOptions()).notes)) == assumed


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("quantizer", ["gptqmodel:1.0.1", ["optimum:1.24.0", "gptqmodel:6.0.3-dev"]], ids=str)
def test_gptqmodel_before_7_subtracts_from_whole_words(tmp_path, quantizer, bits):
    assert_zero_points(saved(tmp_path, BY_WORD[bits], bits, meta={"quantizer": quantizer}), ZEROS[bits])


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", ["7.0.0", "7.7.0"])
def test_gptqmodel_7_shifts_each_field_only_for_3_bits(tmp_path, version, bits):
    words = BY_FIELD_3 if bits == 3 else BY_WORD[bits]
    assert_zero_points(saved(tmp_path, words, bits, **gptqmodel(version)), ZEROS[bits])


@pytest.mark.parametrize("settings", [{}, gptqmodel("2.2.0"), gptqmodel("7.7.0")], ids=str)
@pytest.mark.parametrize("words", [MIDDLE_BY_WORD_3, MIDDLE_BY_FIELD_3])
def test_symmetric_3_bits_are_read_right_whoever_saved_them_last(tmp_path, words, settings):
    assert_zero_points(saved(tmp_path, words, 3, sym=True, **settings), MIDDLE[3])


@pytest.mark.parametrize(("version", "words"), [("7.3.1", EIGHT_BITS_AS_FOUR), ("7.3.2", BY_WORD[8])])
def test_a_layer_of_other_bits_once_got_the_offset_of_the_models_bits(tmp_path, version, words):
    settings = {"model_bits": 4, "dynamic": {"fc": {"bits": 8}}, **gptqmodel(version)}
    assert_zero_points(saved(tmp_path, words, 8, **settings), ZEROS[8])


def test_a_layer_that_was_shifted_in_fields_of_the_wrong_width_is_not_read(tmp_path):
    settings = {"model_bits": 3, "dynamic": {"fc": {"bits": 4}}}
    assert_zero_points(saved(tmp_path, BY_WORD[4], 4, **settings, **gptqmodel("7.3.2")), ZEROS[4])
    with pytest.raises(NumstabError, match="layout is not known"):
        read(saved(tmp_path, BY_WORD[4], 4, **settings, **gptqmodel("7.0.0")))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_autoround_borrows_until_it_stores_a_zero_point_of_0_as_1(tmp_path, bits):
    assert_zero_points(saved(tmp_path, BY_WORD[bits], bits, autoround_version="0.15.1"), ZEROS[bits])
    at_least_one = [max(zero, 1) for zero in ZEROS[bits]]
    assert_zero_points(saved(tmp_path, WITHOUT_0[bits], bits, autoround_version="0.16.0"), at_least_one)


@pytest.mark.parametrize("settings", [{}, {"autoround_version": "0.9.7"}, {"meta": {"quantizer": 7}}], ids=str)
def test_an_unknown_writer_is_said_to_be_assumed_where_the_two_ways_differ(tmp_path, settings):
    saved(tmp_path, "7777776f 77777777 77777777 77777777", 4, **settings)  # by word, the second would be 8
    assert_zero_points(tmp_path, [0, 7, *[8] * 30], assumed=True)
    saved(tmp_path, "f7777776 77777777 77777777 77777777", 4, **settings)  # a word's last field borrows from none
    assert_zero_points(tmp_path, [7, *[8] * 6, 0, *[8] * 24])


def test_asymmetric_3_bits_of_an_unknown_writer_are_always_assumed(tmp_path):
    assert_zero_points(saved(tmp_path, WITHOUT_0[3], 3), [max(zero, 1) for zero in ZEROS[3]], assumed=True)
