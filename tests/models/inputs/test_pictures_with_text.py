import base64
import json

import pytest
import torch
import transformers

import numstab_core as ns
from numstab_core.backends.torch.workload import Batch
from numstab_core.models.inputs.data_files import Medium, read_data
from numstab_core.models.inputs.pretrained_inputs import inputs_for
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.inputs.prompts import chat_template
from numstab_core.models.tasks.registry import task_for
from tests.models.multimodal import ID, chat_batch, photo, photos_in, saved, template_with, tokenizer_of
from tests.models.tiny import lines


def prepared(folder, model, **options):
    task = task_for(model, Processors(model.config, folder, "It"))
    return task, inputs_for(model, task.processors, task.style, InputOptions(**options))


def assert_same(batch, expected):
    assert batch.keys() >= expected.keys()
    for name, value in expected.items():
        assert batch[name].tolist() == value.tolist(), name


def turn(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_every_layout_of_data_gives_what_transformers_makes(family, tmp_path):
    model = saved(tmp_path / "model", family)
    first, second = photos_in(tmp_path / "data", 3)[:2]
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "data/1.png").read_bytes()).decode()
    word = {"type": "text", "text": "or"}
    rows = [
        {"messages": turn({"type": "image", "path": "0.png"}, word, {"type": "image", "image": "./1.png"})},
        {"messages": turn({"type": "image", "url": "0.png"}, word, {"type": "image_url", "image_url": {"url": url}})},
        {"messages": turn({"type": "image"}, word, {"type": "image", "text": None}), "images": ["0.png", url]},
        {"conversations": [{"from": "human", "value": "<image>\nor<image>"}], "image": ["0.png", "1.png"]},
        {"file_name": "1.png", "caption": "what"},
        {"text": "no picture"},
    ]
    lines(tmp_path / "data/chats.jsonl", map(json.dumps, rows))
    _, inputs = prepared(tmp_path / "model", model, data=tmp_path / "data")
    for batch in inputs.batches[:4]:
        assert_same(batch, chat_batch(tmp_path / "model", family, [first, "or", second]))
    assert_same(inputs.batches[4], chat_batch(tmp_path / "model", family, [second, "what"]))
    assert tokenizer_of(family).decode(inputs.batches[5]["input_ids"][0]) == "<s>user:no picture</s>assistant:"
    assert "named by no example: 1 picture, such as 2.png" in inputs.note


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": turn({"type": "image", "url": "https://example.org/a.png"})}, "fetches nothing that data names"),
        ({"text": "hi", "image": "../0.png"}, "outside the data file's folder"),
        ({"text": "hi", "image": "link.png"}, "outside the data file's folder"),
        ({"text": "hi", "image": "missing.png"}, "has no such file"),
        ({"text": "hi", "image": "a\0.png"}, "has no such file"),
        ({"text": "hi", "image": "data:image/png;base64,abcde"}, "cut off, or is not in base64"),
        ({"text": "hi", "image": [7]}, "neither a path nor a data: URL"),
        ({"messages": turn({"type": "image"})}, "1 image part without a path, and 0 in its images column"),
        ({"text": "<image> or <image>", "image": "0.png"}, "2 <image> markers and 1 picture"),
        ({"messages": turn({"type": "video", "path": "a.mp4"})}, "part of type video"),
    ],
)
def test_a_picture_that_cannot_be_had_is_refused_with_its_line(row, message, tmp_path):
    photos_in(tmp_path, 1)
    photos_in(tmp_path / "data", 1)
    (tmp_path / "data/link.png").symlink_to(tmp_path / "0.png")
    with pytest.raises(ns.NumstabError, match=f"Line 1 of a.jsonl .*{message}"):
        read_data(lines(tmp_path / "data/a.jsonl", [json.dumps(row)]), Medium.PICTURES_WITH_TEXT, "It")


def test_text_beside_data_is_refused_where_it_would_be_ignored(tmp_path):
    model = saved(tmp_path / "model", "llava")
    prompts = lines(tmp_path / "a.txt", ["hi"])
    with pytest.raises(ns.NumstabError, match="Beside a text, It takes pictures"):
        prepared(tmp_path / "model", model, text="hi", data=prompts)
    with pytest.raises(ns.NumstabError, match="not both"):
        ns.trace(torch.nn.Linear(2, 2), "hi", data=prompts)


def test_a_template_gets_content_in_the_form_that_it_reads():
    by_role = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ '[' + m.content + ']' }}{% else %}"
        "{{ m.content | selectattr('type', 'equalto', 'text') | map(attribute='text') | join }}{% endif %}{% endfor %}"
    )
    strings = "{% for m in messages %}{{ m.content }};{% endfor %}"
    with_picture = {"role": "user", "content": "a", "parts": [{"type": "image"}, {"type": "text", "text": "a"}]}
    # One template, to start one process. The first turn's name picks how it behaves.
    cases = {"parts": template_with("P"), "by role": by_role, "strings": strings, "none": "nothing"}
    template = "".join(f"{{% if messages[0].name == '{name}' %}}{body}{{% endif %}}" for name, body in cases.items())
    conversations = [
        [{"role": "user", "content": "a", "name": "parts"}],
        [{"role": "system", "content": "s", "name": "by role"}, {"role": "user", "content": "a"}],
        [with_picture | {"name": "strings"}],
        [{"role": "user", "content": "a", "name": "none"}],
    ]
    rendered = chat_template.render(
        tokenizer_of("llava"), list(map(chat_template.Conversation, conversations)), 100, template, "<image>"
    )
    assert [chat.text for chat in rendered[:3]] == ["<s>user:a</s>assistant:", "[s]a", "<image>\na;"]
    assert [chat.drops_text for chat in rendered] == [False, False, False, True]


def test_settings_lead_the_processor_nowhere(tmp_path, monkeypatch):
    model = saved(tmp_path, "clip")
    audio = {"audio_tokenizer_class": "DacModel", "audio_tokenizer_name_or_path": str(tmp_path / "elsewhere")}
    settings = {"audio_tokenizer": audio, "processor_class": "pipeline", "auto_map": {"AutoProcessor": "own.Own"}}
    (tmp_path / "processor_config.json").write_text(json.dumps(settings))
    (tmp_path / "own.py").write_text("raise SystemExit")
    monkeypatch.setattr(transformers.DacModel, "from_pretrained", lambda *_, **__: pytest.fail("it was loaded"))
    assert len(prepared(tmp_path, model)[1].batches) == 4


def test_without_an_image_processor_the_texts_run_and_the_note_says_why(tmp_path):
    model = saved(tmp_path, "llava")
    for name in ("preprocessor_config.json", "processor_config.json", "chat_template.json"):
        (tmp_path / name).unlink()
    _, inputs = prepared(tmp_path, model)
    assert not any("pixel_values" in batch for batch in inputs.batches)
    assert "No picture was run. There is no preprocessor_config.json" in inputs.note


def test_the_built_in_pictures_are_not_tiled_unless_input_size_has_room(tmp_path):
    model = saved(tmp_path, "idefics3")
    _, inputs = prepared(tmp_path, model, input_size=400)
    tiles = [batch["pixel_values"].shape[1] for batch in inputs.batches if "pixel_values" in batch]
    assert tiles == [1] * 8 + [2 * 2 + 1]
    assert inputs.batches[-1]["input_ids"].shape == (1, 400)


def test_a_batch_grows_as_if_its_picture_or_its_text_had_been_larger(tmp_path):
    model = saved(tmp_path, "qwen2_vl")
    task = task_for(model, Processors(model.config, tmp_path, "It"))
    small, tiled = photo(0, (32, 32)), photo(0, (64, 64))
    for corner in ((0, 0), (0, 32), (32, 0), (32, 32)):
        tiled.paste(small, corner)
    batch = Batch((), chat_batch(tmp_path, "qwen2_vl", [small, "hi"]))
    tokens, pixels = task.axes_of(batch)
    assert (pixels.size, pixels.limit) == (32, 64)
    assert_same(pixels.resized(64).kwargs, chat_batch(tmp_path, "qwen2_vl", [tiled, "hi"]))
    longer = tokens.resized(100).kwargs
    assert (longer["input_ids"] == ID["<|image_pad|>"]).sum() == 4
    assert model(**longer).logits.shape[1] == 100
    assert tokens.smallest == len(tokenizer_of("qwen2_vl")("user:<|vision_start|>")["input_ids"]) + 4
