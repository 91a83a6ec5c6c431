import gguf
import pytest

import numstab_core as ns
from numstab_core.files.sources import hub
from numstab_core.service.access import Access
from numstab_core.service.requests import Upload
from numstab_core.service.working.gguf_listing import gguf_files_at
from numstab_core.ui.forms.candidates_form import _uploaded
from tests.gguf_files.tiny_models import HELD_OUT, TEXTS, altered, tiny
from tests.pages.driving import address_of, fill, go_to, press, reloaded, tab_of, table_with, text_of, visit


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_named_size_gives_a_gguf_with_the_types_and_the_error_that_the_page_states(tmp_path, kind):
    tiny(tmp_path / "model", kind)
    app = visit("Trade_offs", source=tmp_path / "model", runtime="llama.cpp", like="Q5_K_S")
    planned = dict(table_with(app, "Format")[["Name", "Format"]].to_numpy())
    (made,) = tab_of(press(app, "Quantise and measure")).answer().quantised_models
    (file,) = tab_of(app).service.access.paths(made.file)
    assert file.name == "model-quantised.gguf"
    assert made.result.formats.items() <= planned.items()
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors} == {
        "F32",
        *made.result.formats.values(),
    }
    measured = ns.diff(tmp_path / "model", file, HELD_OUT).details["output"]["kl"]
    assert made.result.held_out.kl == pytest.approx(measured, rel=0.1)
    again = text_of(visit("Trade_offs", **address_of(app) | {"runtime": "llama.cpp", "like": "Q5_K_S"}))
    assert f"a KL of {made.result.held_out.kl:.3g}" in again
    assert "llama.cpp was not found" in again
    assert "--size Q5_K_S" in app.code[0].value


def test_the_files_of_a_folder_are_ranked_and_the_form_comes_back_after_a_reload(tmp_path):
    tiny(tmp_path / "model", "llama")
    (tmp_path / "files").mkdir()
    for format in ("Q8_0", "Q4_0"):
        ns.convert(tmp_path / "model", tmp_path / f"files/m-{format}.gguf", format, inputs="a b")
    wrong = altered(tmp_path / "files/m-Q8_0.gguf", tmp_path / "files/m-wrong.gguf", settings={".rope.freq_base": 9.0})
    app = fill(visit("Compare"), compared="Two models", diff__kind="Id or folder", diff__place=str(tmp_path / "model"))
    fill(app, diff__text="\n".join(text.replace("\n", " ") for text in TEXTS[:6]), candidate=str(tmp_path / "files"))
    fill(app, **{f"candidate:files:{tmp_path / 'files'}": ["m-Q4_0.gguf", "m-Q8_0.gguf", wrong.name]})
    app = reloaded(press(app, "Rank them"), "Compare")
    assert "The smallest safe candidate is m-Q8_0.gguf" in text_of(app)
    assert "Out of date" not in text_of(app)
    table = table_with(app, "Beaten by")
    assert list(table["Name"]) == ["m-Q8_0.gguf", "m-Q4_0.gguf", "m-wrong.gguf"]
    assert "rope_theta is not the reference's" in text_of(app).replace("`", "").replace("\\", "")
    for page in ("Timeline", "Op_types", "Heatmaps", None):
        assert "m-Q8_0.gguf" in text_of(go_to(app, page))


def test_a_repositorys_files_get_addresses_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "names_in", lambda place: ["README.md", "a-Q4_0.gguf", "big/a-f16.gguf", "mmproj.gguf"])
    assert gguf_files_at("org/a-GGUF", Access(tmp_path, loopback=False), None) == {
        "a-Q4_0.gguf": "hf.co/org/a-GGUF/blob/main/a-Q4_0.gguf",
        "big/a-f16.gguf": "hf.co/org/a-GGUF/blob/main/big/a-f16.gguf",
    }


def test_each_uploaded_gguf_is_a_candidate():
    candidates = _uploaded(Upload("token", ("a.gguf", "b-00001-of-00002.gguf", "b-00002-of-00002.gguf"), "3 files"))
    assert [len(candidate.upload.names) for candidate in candidates] == [1, 2]
