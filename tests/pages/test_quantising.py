import io
import re
import zipfile

import pytest
import torch
import transformers
from safetensors.torch import load_file

from numstab_core.engine.quantising.schemes import USUAL_SCHEMES
from numstab_core.models.inputs.built_in_texts import PROSE
from tests.analyses.quantize.library import kl
from tests.models import tiny
from tests.pages.driving import address_of, fill, press, tab_of, table_with, text_of, visit


@pytest.fixture
def llama(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1}
    return tmp_path / "llama", tiny.saved(tmp_path / "llama", transformers.LlamaForCausalLM, **tiny.FOR_TEXT | sizes)


def test_a_size_gives_a_download_that_loads_with_the_error_that_the_page_states(llama, tmp_path):
    app = fill(visit("Trade_offs", source=llama[0]), mb=0.125)
    assert "with an estimated KL" in text_of(app)
    (made,) = tab_of(press(app, "Quantise and measure")).answer().quantised_models
    assert f"a KL of {made.result.held_out.kl:.3g}" in text_of(visit("Trade_offs", **address_of(app) | {"mb": 0.125}))
    assert f"It is {made.result.verdict}" in text_of(app)
    (file,) = tab_of(app).service.access.paths(made.file)
    zipfile.ZipFile(io.BytesIO(file.read_bytes())).extractall(tmp_path / "out")
    assert file.stat().st_size <= 125_000
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    batches = [{"input_ids": torch.tensor([tokenizer(example.text).input_ids])} for example in PROSE]
    found = kl(llama[1], transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), batches[::-4])
    assert found == pytest.approx(made.result.held_out.kl, rel=0.1)
    assert "to agree with the last measurement" in text_of(fill(app, budget="bits"))


def test_fewer_formats_need_no_new_scores_and_other_settings_wait_to_be_asked(llama):
    app = fill(visit("Trade_offs", source=llama[0]), mix=["int4:group64"], budget="bits", bits=3.0)
    assert "No mix meets 3 bits per weight" in text_of(app)
    (estimate,) = (element.value for element in app.markdown if "No mix meets" in element.value)
    assert not re.search("safe|risky", estimate)  # only a measurement has a verdict
    assert "have not been scored" in text_of(fill(app, keep="*.nothing"))
    assert "No layer matches" in press(app, "Score them").error[0].value


def test_after_a_kl_budget_the_table_is_the_folder_s(llama, tmp_path):
    app = press(visit("Trade_offs", source=llama[0], budget="error", max_kl=0.01), "Quantise and measure")
    (made,) = tab_of(app).answer().quantised_models
    zipfile.ZipFile(tab_of(app).service.access.paths(made.file)[0]).extractall(tmp_path / "out")
    stored, shapes = load_file(tmp_path / "out/model.safetensors"), llama[1].state_dict()
    for name, format in table_with(app, "Format").to_numpy():
        bits = 8 * stored[f"{name}.weight_packed"].nbytes // shapes[f"{name}.weight"].numel()
        assert format.startswith(f"int{bits}:")


def test_the_chart_gains_the_usual_schemes_and_any_other_and_each_view_draws_them():
    app = press(visit("Model_run"), "Run")
    assert set(USUAL_SCHEMES) <= set(table_with(app, "Rounded")["Format"])
    press(fill(app, **{"scheme:KV cache": "fp8_e4m3"}), "Add it")
    fill(app, variant=(variant := "int4:group64 + fp8_e4m3 KV cache"))
    assert "Find a fix" not in [button.label for button in app.button]
    for page in ("Timeline", "Op_types", "Heatmaps"):
        assert "int4:group64" in text_of(view := visit(page, **address_of(app) | {"variant": variant}))
        assert view.get("plotly_chart")
