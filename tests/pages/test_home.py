import gc
import io
import tempfile
import threading

import numpy as np
import pytest
from safetensors.numpy import save
from streamlit import config

import numstab_core as ns
from numstab_core.ui.forms import opening
from tests.pages.driving import press, settled, text_of, visit

BIG = save({"fc.weight": np.full((500, 500), 7e4, np.float32)})


def upload(app, files):
    for name, content in files.items():
        app.file_uploader[0].upload(name, content)
    return settled(app)


def type_in(app, text):
    app.text_input(key="typed").set_value(str(text))
    return press(app, "Open")


def test_an_upload_gives_cards_with_the_memory_saved_and_findings():
    app = upload(visit(), {"Mon Modèle.SAFETENSORS": BIG})
    assert app.header[0].value == "The weights are safe in bf16; unsafe in fp16, fp8_e4m3 and fp8_e5m2."
    assert [(m.label, m.value) for m in app.metric][1:3] == [
        ("From 1 MB, saves 500 kB", "500 kB"),
        ("From 1 MB, saves 750 kB", "250 kB"),
    ]
    assert "fc.weight has 250,000 values beyond fp16's largest" in text_of(app)
    assert "activations were not checked" in text_of(app)


def test_a_bad_file_gets_one_message_and_what_was_open_stays_open():
    app = upload(press(visit(), "Open the example"), {"cut.safetensors": BIG[:-9]})
    assert ["cut.safetensors is cut off" in error.value for error in app.error] == [True]
    assert "Example transformer" in text_of(app)


def test_several_sources_switch_and_closing_them_removes_their_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    app = upload(visit(), {"a.safetensors": BIG, "../b.safetensors": save({"w": np.ones(2)}), "config.json": b"{}"})
    assert app.selectbox(key="switch").options == ["a.safetensors", "b.safetensors"]
    assert len(list(tmp_path.glob("numstab-*/*.safetensors"))) == 2
    settled(app.selectbox(key="switch").select_index(1) and app)
    assert "unsafe" not in app.header[0].value
    for _ in range(2):
        settled(app.button(key="close").click() and app)
    gc.collect()
    assert list(tmp_path.glob("numstab-*")) == []
    assert "source" not in app.query_params


def test_shards_wait_in_the_uploader_for_the_missing_one():
    shards = {f"m-0000{i}-of-00003.safetensors": save({f"w{i}": np.ones(2)}) for i in (1, 2, 3)}
    app = upload(visit(), dict(list(shards.items())[:2]))
    assert "m-00003-of-00003.safetensors is missing" in app.error[0].value
    assert "6 values of 3 tensors" in text_of(upload(app, shards))


def test_saved_results_open(tmp_path):
    ns.scan({"w": np.float32([4e4])}, "fp16").save(tmp_path / "r.numstab")
    for app in (
        upload(visit(), {"r.numstab": (tmp_path / "r.numstab").read_bytes()}),
        visit(source=tmp_path / "r.numstab"),
    ):
        assert app.header[0].value == "The weights are risky in fp16."


def test_formats_and_thresholds_come_from_the_address():
    app = visit(source=opening.EXAMPLE, formats="fp16")
    assert app.header[0].value == "The weights are risky in fp16."
    assert visit(source=opening.EXAMPLE, formats="fp16", max_excess_bits=9).header[0].value.endswith("safe in fp16.")


def test_a_link_to_a_closed_upload_says_so():
    assert "has since been closed" in visit(source="open:abc").error[0].value


def test_an_untyped_array_is_read_as_chosen():
    np.save(file := io.BytesIO(), np.ones(2, np.float16).view("V2"))
    app = visit()
    settled(app.selectbox(key="untyped").select("fp16") and app)
    assert "were read as fp16" in text_of(upload(app, {"x.npy": file.getvalue()}))


def test_long_work_survives_a_page_switch_and_can_be_cancelled(monkeypatch):
    def endless(source, *_, progress):
        while True:
            progress(0.5, "Reading")
            threading.Event().wait(0.01)

    monkeypatch.setattr(opening, "scan_source", endless)
    app = visit()
    app.button(key="example").click().run()
    job = app.session_state["job"]
    app.switch_page("pages/Timeline.py").run()
    assert app.progress[0].value == 50
    app.button(key="cancel_job").click().run()
    job.thread.join(30)
    assert not job.thread.is_alive()
    assert "Nothing is open" in text_of(settled(app))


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
