"""The pages, with a model of diffusers."""

import zipfile

import diffusers
import torch

from numstab_core.ui.state.tab import Slot
from tests.diffusion import tiny
from tests.pages.driving import fill, go_to, press, reloaded, tab_of, text_of, visit


def test_from_a_black_picture_to_a_folder_that_works(tmp_path):
    vae = tiny.seeded(lambda: tiny.vae(sample_size=16))
    tiny.plant_large_stream(vae.decoder, 3e5)
    vae.save_pretrained(tmp_path / "vae")
    app = fill(visit("Model_run"), run__kind="Id or folder", run__place=str(tmp_path / "vae"))
    assert not app.text_area
    app = press(app, "Run")
    assert "Unsafe in fp16" in app.header[0].value
    assert "100% NaN or infinite" in app.get("plotly_chart")[0].proto.spec
    assert "force" in text_of(app)

    app = reloaded(press(press(go_to(app, "Fix"), "Find a fix"), "Write the fp16 model"), "Fix")
    assert "The written folder is safe" in text_of(app)
    (file,) = tab_of(app).service.access.paths(tab_of(app).answer(Slot.PLAN).written_fix.file)
    zipfile.ZipFile(file).extractall(tmp_path / "fixed")
    fixed = diffusers.AutoencoderKL.from_pretrained(tmp_path / "fixed", dtype=torch.float16)
    pixels = torch.rand(1, 3, 48, 48)
    torch.testing.assert_close(fixed(pixels.half()).sample.float(), vae(pixels).sample, atol=0.02, rtol=0)


def test_an_opened_pipeline_waits_for_a_click_and_then_shows_its_steps(tmp_path):
    tiny.seeded(tiny.ddim).save_pretrained(tmp_path / "pipeline")
    app = visit(source=tmp_path / "pipeline")
    assert tab_of(app).answer().sensitivity is None
    app = press(go_to(app, "Model_run"), "Run")
    assert len(tab_of(app).answer().runs) == 4  # and no quantised scheme was tried unasked
    assert "The denoiser is furthest off at timestep" in text_of(go_to(app, "Timeline"))
