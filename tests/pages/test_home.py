import io
import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save
from safetensors.torch import load_file
from streamlit import config

import numstab_core as ns
from numstab_core.results.details import ScanDetails
from tests.pages.driving import (
    EXAMPLE,
    address_of,
    fill,
    press,
    reloaded,
    settled,
    tab_of,
    table_with,
    text_of,
    tiny_gpt2,
    upload,
    visit,
    weights,
)

BIG = weights(7e4)


def type_in(app, text):
    app.text_input(key="typed").set_value(str(text))
    return press(app, "Open")


def uploaded_files(app):
    return sorted(path.name for path in tab_of(app).service.access.uploads.glob("*/*.safetensors"))


def test_an_upload_gives_advice_with_the_size_of_each_format():
    app = upload(visit(), "open", {"Mon Modèle.SAFETENSORS": BIG})
    assert app.header[0].value.startswith("Mon Modèle.SAFETENSORS: Unsafe in fp16. The weights fit bf16")
    assert table_with(app, "Rounded")[["Verdict", "Reason", "Bytes"]][:2].to_numpy().tolist() == [
        ["unsafe", "overflow", 500_000],
        ["safe", "", 500_000],
    ]
    assert "`numstab convert SOURCE out.safetensors --format bf16`" in text_of(app)
    assert ("No model was run]" in text_of(app), "Everything ran]" in text_of(app)) == (True, False)
    assert "fc.weight has 250,000 values beyond fp16's largest" in text_of(app)
    assert "say nothing of activations" in text_of(app)
    assert app.multiselect(key="formats").value == ["fp16", "bf16", "fp8_e4m3:channel", "int8:channel", "int4:group64"]


def test_a_model_that_can_be_run_is_run_unasked_and_its_output_decides():
    app = visit(source=EXAMPLE, formats="fp16", max_excess_bits=9)  # by which its weights alone are safe
    assert app.header[0].value == "Example transformer: Unsafe in fp16."
    assert "linear in layers.4.mlp.down reaches" in text_of(app)
    assert "The verdicts rest on the model's output" in text_of(app).replace("\\", "")


def test_the_page_has_the_kl_that_plain_torch_gives(tmp_path):
    tiny_gpt2(tmp_path)
    app = fill(visit("Trade_offs", source=tmp_path, formats="fp8_e5m2"), weigh__text="abcdefg")
    app = reloaded(press(app, "Run on these inputs"))
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.arange(1, 8)[None]
    with torch.no_grad():
        before = model(ids).logits.double().log_softmax(-1)
        for matrix in (parameter for parameter in model.transformer.h.parameters() if parameter.dim() == 2):
            matrix.copy_(matrix.to(torch.float8_e5m2))
        kl = float((before.exp() * (before - model(ids).logits.double().log_softmax(-1))).sum(-1).mean())
    assert ScanDetails.of(app.session_state["view"][1].run).outputs["fp8_e5m2"].kl == pytest.approx(kl, rel=1e-2)
    assert f"It has KL {kl:.2g}" in text_of(app)
    assert "Text: `abcdefg`" in text_of(app)


def test_a_large_model_waits_to_be_asked(monkeypatch):
    monkeypatch.setattr("numstab_core.service.viewing.CHEAP_VALUES", 1000)
    app = visit(source=EXAMPLE, formats="bf16")
    assert app.header[0].value.endswith("The model has not been run yet.")
    assert table_with(app, "Verdict")["Verdict"].tolist() == ["not run yet"]
    assert press(app, "Run the model").header[0].value.endswith("Use bf16.")


def test_a_model_that_cannot_be_run_says_why_and_keeps_its_weights_verdict():
    app = upload(visit(), "open", {"model.safetensors": BIG, "config.json": b'{"model_type": "mine"}'})
    assert "The weights fit" in app.header[0].value
    assert "are judged. transformers has no model of type 'mine'" in text_of(app)
    assert not app.error


def test_a_damaged_upload_leaves_what_was_open_and_does_not_spoil_the_next():
    app = upload(upload(visit(), "open", {"first.safetensors": BIG}), "open", {"w.safetensors": BIG[:-9]})
    assert [error.value.startswith("w.safetensors is cut off") for error in app.error] == [True]
    assert app.header[0].value.startswith("first.safetensors")
    app = upload(app, "open", {"w.safetensors": BIG})
    assert (len(app.error), app.header[0].value.split(":")[0]) == (0, "w.safetensors")


def test_closing_an_upload_removes_its_files():
    app = upload(visit(), "open", {"../closed.safetensors": BIG, "config.json": b"{}"})
    assert "closed.safetensors" in uploaded_files(app)
    settled(app.button(key="close").click() and app)
    assert "closed.safetensors" not in uploaded_files(app)
    assert "source" not in app.query_params


def test_shards_wait_for_the_missing_one_but_do_not_hold_up_another_file():
    shards = [(f"m-0000{i}-of-00004.safetensors", save({f"w{i}": np.ones(2)})) for i in (1, 2, 3, 4)]
    app = upload(visit(), "open", shards[:2])
    assert "m-00003-of-00004.safetensors is missing" in upload(app, "open", shards[3:]).error[0].value
    assert "8 values of 4 tensors" in text_of(upload(app, "open", shards[2:3]))
    app = upload(upload(app, "open", shards[:2]), "open", {"other.safetensors": BIG})
    assert app.header[0].value.startswith("other.safetensors")


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["run1_500.safetensors", "run1_1000.safetensors", "run1_1500.safetensors"], [500, 1000, 1500]),
        (["model.safetensors"] * 3, [1, 2, 3]),
    ],
)
def test_files_that_open_apart_say_so_show_the_worst_and_can_be_joined(names, steps):
    app = upload(visit(formats="fp16"), "open", list(zip(names, map(weights, (1, 2, 7e4)), strict=True)))
    assert app.header[0].value.endswith(f"{names[2]}: Unsafe in fp16.")
    assert "These 3 files were opened separately" in text_of(app)
    assert text_of(app).count("` The weights are safe in fp16.") == 2
    app = press(app, "Join them as the steps of one run")
    assert f"{names[2]} as step {steps[2]:,}." in text_of(app)
    table = app.session_state["view"][1].run.table
    assert table[["step", "verdict"]].to_numpy().tolist() == [
        [steps[0], "safe"],
        [steps[1], "safe"],
        [steps[2], "unsafe"],
    ]


def test_a_folder_is_uploaded_whole():
    files = {f"run/checkpoint-{step}/model.safetensors": weights(step * 70) for step in (10, 1000)}
    app = upload(fill(visit(formats="fp16"), open__folder=True), "open", files)
    assert app.header[0].value == "run: Unsafe in fp16."
    assert "checkpoint-1000/model.safetensors as step 1,000" in text_of(app)


def test_saved_results_open_as_they_were_judged_and_say_when_they_are_judged_again(tmp_path):
    ns.scan({"w": np.float32([4e4])}, "fp16", min_headroom_bits=2).save(saved := tmp_path / "r.numstab")
    assert visit(source=saved).header[0].value.endswith("Risky in fp16.")
    app = fill(upload(visit(), "open", {"w.safetensors": BIG}), min_headroom_bits=0.0)
    app = upload(app, "open", {"r.numstab": saved.read_bytes()})
    assert (app.header[0].value.endswith("Risky in fp16."), app.number_input(key="min_headroom_bits").value) == (
        True,
        2,
    )
    assert not app.info
    app = fill(app, min_headroom_bits=0.5)
    assert app.header[0].value.endswith("The weights fit fp16.")
    assert app.info[0].value.endswith("As it was saved: The weights are risky in fp16.")


def test_the_saved_verdict_of_an_output_is_never_replaced_by_that_of_the_weights(tmp_path):
    visit(source=EXAMPLE, formats="fp16").session_state["view"][1].run.save(saved := tmp_path / "r.numstab")
    assert visit(source=saved, max_excess_bits=9).header[0].value.endswith("Unsafe in fp16.")


def test_formats_and_thresholds_come_from_the_address(tmp_path):
    np.save(path := tmp_path / "w.npy", np.float32([4e4]))
    assert visit(source=path, formats="fp16").header[0].value.endswith("Risky in fp16.")
    assert visit(source=path, formats="fp16", min_headroom_bits=0.5).header[0].value.endswith("fit fp16.")


def test_a_link_to_a_closed_upload_says_so():
    assert "has since been closed" in visit(source="open:abc").error[0].value


def test_a_result_whose_file_has_changed_says_so_after_a_reload(tmp_path):
    np.save(path := tmp_path / "w.npy", np.float32([1]))
    app = visit(source=path, formats="fp16")
    np.save(path, np.float32([7e4]))
    app = reloaded(app)
    assert "has changed" in app.warning[0].value
    assert "has changed since it was opened" in visit("Heatmaps", **address_of(app), tensor="w").error[0].value
    app = press(app, "Ask again")
    assert (len(app.warning), app.header[0].value.endswith("Unsafe in fp16.")) == (0, True)


def test_recent_results_open_in_a_new_tab_and_can_be_deleted():
    token = tab_of(upload(visit(), "open", {"recent.safetensors": BIG})).answer().token
    app = visit()
    assert "**recent.safetensors:** The weights are unsafe in fp16;" in text_of(app)
    assert settled(app.button(key=f"recent:{token}").click() and app).header[0].value.startswith("recent.safetensors")
    assert "recent.safetensors" not in text_of(settled(app.button(key=f"delete:{token}").click() and app))
    assert "closed or deleted" in visit(source=f"open:{token}").error[0].value


def test_an_untyped_array_is_read_as_chosen():
    np.save(file := io.BytesIO(), np.ones(2, np.float16).view("V2"))
    assert "were read as fp16" in text_of(upload(fill(visit(), untyped="fp16"), "open", {"x.npy": file.getvalue()}))


@pytest.mark.parametrize(
    ("page", "words"), [("Training", "no steps of training"), ("Tensor_history", "not a tensor history")]
)
def test_a_file_that_a_page_cannot_draw_gets_a_message(page, words):
    (info,) = upload(visit(page), "open", {"w.safetensors": BIG}).info
    assert info.value.startswith("`w.safetensors` is open")
    assert words in info.value


def test_a_recording_goes_by_its_file_s_name():
    log = json.dumps({"log_history": [{"step": 1, "loss": 1}]}).encode()
    assert upload(visit(), "open", {"trainer_state.json": log}).header[0].value.startswith("trainer_state.json: ")


@pytest.fixture
def served_to_others(tmp_path):
    (tmp_path / "root").mkdir()
    for path in ("secret.npy", "root/public.npy"):
        np.save(tmp_path / path, np.ones(2))
    (tmp_path / "root/links").mkdir()
    (tmp_path / "root/links/out.npy").symlink_to(tmp_path / "secret.npy")
    config.set_option("server.address", "0.0.0.0")
    yield tmp_path
    config.set_option("server.address", "127.0.0.1")


def test_a_typed_path_opens_even_in_quotes(tmp_path):
    np.save(tmp_path / "my dump.npy", np.ones(2))
    assert "my dump.npy" in text_of(type_in(visit(), f' "{tmp_path}/my dump.npy" '))


def test_local_paths_are_off_for_other_machines(served_to_others):
    path = served_to_others / "secret.npy"
    for app in (type_in(visit(), path), visit(source=path)):
        assert "Local paths are off" in app.error[0].value


def test_local_paths_stay_inside_the_root(served_to_others, monkeypatch):
    monkeypatch.setenv("NUMSTAB_ROOT", str(served_to_others / "root"))
    assert "public.npy" in text_of(visit(source="public.npy"))
    for path in (served_to_others / "secret.npy", "../secret.npy", "../absent.npy", "links/out.npy", "links"):
        assert "outside the folder" in visit(source=path).error[0].value


def test_served_to_others_nobody_sees_another_s_results(served_to_others):
    first = upload(visit(), "open", {"private.safetensors": BIG})
    assert "private.safetensors" in text_of(reloaded(first))
    assert "private" not in text_of(visit())
    config.set_option("server.address", "127.0.0.1")
    assert "private" not in text_of(visit())


def test_a_run_never_speaks_for_weights_that_it_did_not_load(tmp_path):
    tiny_gpt2(tmp_path)
    other = {name: tensor * 2 for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    torch.save(other, tmp_path / "pytorch_model.bin")
    assert "Use " in visit(source=tmp_path / "model.safetensors").header[0].value
    app = visit(source=tmp_path / "pytorch_model.bin")
    assert "The weights fit" in app.header[0].value
    assert "Try each recipe, and trace its ops" not in [button.label for button in app.button]
    (tmp_path / "pytorch_model.bin").rename(tmp_path / "ema.pt")
    app = visit(source=tmp_path)
    assert "The weights fit" in app.header[0].value
    assert "are not part of the model that its config builds" in text_of(app)


def test_a_config_with_too_few_layers_is_not_run(tmp_path):
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=3, n_head=1)).save_pretrained(tmp_path)
    transformers.GPT2Config(n_embd=8, n_layer=2, n_head=1, architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path)
    assert "too few layers for transformer.h.2." in text_of(visit(source=tmp_path))
    assert "too few layers" in visit("Model_run", source=f"run:{tmp_path}").error[0].value


@pytest.mark.parametrize(
    ("page", "button"), [(None, None), ("Model_run", "Run"), ("Fix", "Find a fix"), ("Stability", "Test it")]
)
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_every_result_is_out_of_date_once_its_model_has_changed(page, button, name, tmp_path):
    tiny_gpt2(tmp_path)
    app = press(visit(page, source=tmp_path), button) if button else visit(source=tmp_path)
    (tmp_path / "train.log").write_text("step 1")
    assert not settled(app).warning
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes())
    token = address_of(app)[{"Fix": "plan", "Stability": "stability"}.get(page, "result")]
    assert reloaded(app, page).button(key=f"again:{token}")


def test_all_that_is_open_outlasts_a_reload():
    app = upload(upload(visit(), "open", {"a.safetensors": BIG}), "open", {"b.safetensors": BIG})
    assert reloaded(app).selectbox(key="switch").options == ["a.safetensors", "b.safetensors"]


def test_a_link_to_a_job_of_a_server_that_has_stopped_says_so():
    assert "no longer running" in visit("Fix", job="0" * 24).info[0].value


def test_an_index_waits_for_its_shard_but_not_for_a_file_whose_name_is_only_part_of_the_message():
    index = {"model.safetensors.index.json": b'{"weight_map": {"fc.weight": "first.safetensors"}}'}
    app = upload(upload(visit(), "open", index), "open", {"model.safetensors": BIG})
    assert app.header[0].value.startswith("model.safetensors")
    app = upload(app, "open", index)
    assert "first.safetensors is missing" in app.error[0].value
    upload(app, "open", {"first.safetensors": BIG})
    assert set(app.session_state["tab"].answer().request.subject.upload.names) == {*index, "first.safetensors"}


@pytest.mark.parametrize("named_by", ["folder", "config"])
def test_lone_weights_are_run_in_the_model_that_the_user_names(named_by, tmp_path):
    files = tiny_gpt2(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():  # each weight fits fp16, and the layer's result does not
        model.transformer.h[0].mlp.c_fc.bias.fill_(1000)
        model.transformer.h[0].mlp.c_proj.weight.fill_(100)
    optimizer = {"state": {0: {"exp_avg": torch.ones(28, 8)}}}
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"state_dict": state, "optimizer": optimizer}, saved := io.BytesIO())
    app = upload(visit(formats="fp16"), "open", {"tuned.pt": saved.getvalue()})
    assert app.header[0].value == "tuned.pt: The weights fit fp16."
    if named_by == "folder":
        app.text_input(key="named_model").set_value(str(tmp_path))
        app = press(app, "Run these weights")
    else:
        app = upload(app, "named_model:files", {name: files[name] for name in files if name.endswith(".json")})
        app = press(app, "Run them with these files")
    assert not model.half()(torch.arange(5)[None]).logits.isfinite().all()
    assert app.header[0].value == "tuned.pt: Unsafe in fp16."
    assert re.search(r"Why:.* in transformer.h.0.mlp.c_proj .*reaches", text_of(reloaded(app)))


def test_weights_of_another_model_are_not_run_in_it(tmp_path):
    tiny_gpt2(tmp_path)
    app = upload(visit(formats="bf16"), "open", {"w.safetensors": BIG})
    app.text_input(key="named_model").set_value(str(tmp_path))
    app = press(app, "Run these weights")
    assert "Its model could not be run" in app.warning[0].value
    assert app.header[0].value.endswith("The weights fit bf16.")
