"""The dashboard's kept results in version 2 of their schema, and what the migration of version 1 must preserve."""

import shutil
from pathlib import Path
from typing import get_args

import msgspec
import pytest

from numstab_core.service import answer_sentences
from numstab_core.service.requests import Request, Upload
from numstab_core.service.serving.store import Store
from tests.released.test_released import assert_has_all_of

HERE = Path(__file__).parent
VERSION_2 = HERE / "recent2"


def without_tables(value):
    """Arrow's bytes name the version of pandas that wrote them."""
    if isinstance(value, dict):
        return {key: without_tables(item) for key, item in value.items() if not isinstance(item, bytes)}
    return value


def stored_fields(folder):
    card = msgspec.json.decode((folder / "card.json").read_bytes())
    answer = msgspec.msgpack.decode((folder / "answer.msgpack").read_bytes())
    return {"request": card["request"], "runs": card["runs"], "answer": without_tables(answer)}


def test_there_is_a_sample_of_every_kind_of_request_and_of_every_part_of_an_answer():
    assert {type(card.request) for card in Store(VERSION_2).cards()} == set(get_args(Request))
    answers = [stored_fields(folder)["answer"] for folder in VERSION_2.iterdir()]
    never_filled = {key for key in answers[0] if not any(answer[key] for answer in answers)}
    assert never_filled <= {"run_error", "quantise_error", "is_graph", "parameter_count"}  # plain scalars


@pytest.mark.parametrize("folder", sorted(VERSION_2.iterdir()), ids=lambda folder: folder.name[-2:])
def test_version_2_opens_whole_and_is_written_again_under_the_same_keys(folder, tmp_path):
    answer = Store(VERSION_2).get(folder.name)
    assert answer_sentences.sentence(answer)
    Store(tmp_path).put(answer)
    assert_has_all_of(stored_fields(tmp_path / folder.name), stored_fields(folder))


def test_a_kept_graph_in_8_and_4_bits_keeps_its_time_and_its_wide_nodes():
    answer = Store(VERSION_2).get(f"{9:024x}")
    (model,) = answer.quantised_models
    assert (model.settings.file_kind, model.result.made_up) == ("onnx", True)
    assert (round(model.result.time, 2), model.result.fp32_nodes[0]) == (1.0, "/0/0.0/Conv")
    assert all(group.times for group in answer.layer_scores[0].groups.values())


def test_version_1_keeps_its_sensitivities_and_its_measured_mix():
    folder = HERE / "recent1" / ("0" * 24)
    stored = msgspec.msgpack.decode((folder / "answer.msgpack").read_bytes())
    answer = Store(folder.parent).get(folder.name)
    assert answer.sensitivity.estimates.harms == stored["weighed"]["sensitivity"]["harms"]
    assert answer.sensitivity.format_results["fp16"].score.kl == stored["weighed"]["tried"]["fp16"]["score"]["kl"]
    ((mix, figures),) = answer.measured_mixes
    assert (mix, figures.kl) == (stored["measured"][0][0], stored["measured"][0][1]["kl"])


def test_an_image_of_version_1_becomes_the_data_of_its_request(tmp_path):
    folder = shutil.copytree(HERE / "recent1" / ("0" * 24), tmp_path / ("0" * 24))
    card = msgspec.json.decode((folder / "card.json").read_bytes())
    image = {"type": "Upload", "folder": "f", "names": ["cat.png"], "label": "cat.png", "is_folder": False}
    card["request"]["inputs"] |= {"text": "", "image": image}
    (folder / "card.json").write_bytes(msgspec.json.encode(card))
    assert Store(tmp_path).get(folder.name).request.inputs.data == Upload("f", ("cat.png",), "cat.png")


@pytest.mark.parametrize("name", ["card.json", "answer.msgpack"])
def test_version_1_with_a_damaged_key_is_absent(name, tmp_path):
    folder = shutil.copytree(HERE / "recent1" / ("0" * 24), tmp_path / ("0" * 24))
    (folder / name).write_bytes((folder / name).read_bytes().replace(b"place", b"plaze"))
    assert Store(tmp_path).get(folder.name) is None
