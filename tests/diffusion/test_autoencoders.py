"""A VAE by itself: its verdict, its pictures, and a fix as a folder. Plain torch gives the expected values."""

import base64
import copy
import io
import json

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import numstab_core as ns
from numstab_core.base.errors import NumstabError
from numstab_core.charts.report import report_html
from numstab_core.service.requests import DiffRequest, SourceSpec
from tests.diffusion import tiny
from tests.rules.test_one_judge_of_folders import ask


def photo(side=32, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)).resize(
        (side, side)
    )


def pixels_of(picture):
    return torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1


def psnr(expected, given):
    return float(10 * torch.log10(4 / (expected.clamp(-1, 1) - given.float().clamp(-1, 1)).square().mean()))


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    vae = tiny.seeded(tiny.vae)
    tiny.plant_large_stream(vae.encoder, 3e5)
    tiny.plant_large_stream(vae.decoder, 3e5)
    return vae, saved(vae, tmp_path_factory.mktemp("vae") / "vae")


@torch.no_grad()
def test_the_psnr_is_that_of_the_decoder_on_the_encoders_latents(tmp_path):
    vae = tiny.seeded(lambda: tiny.vae(scaling_factor=1.0))
    photo().save(tmp_path / "photo.png")
    run = ns.trace(saved(vae, tmp_path / "vae"), format="bf16", image=tmp_path / "photo.png")

    torch.manual_seed(0)
    latents = vae.encode(pixels_of(photo())).latent_dist.sample()
    expected = psnr(vae.decode(latents).sample, copy.deepcopy(vae).bfloat16().decode(latents.bfloat16()).sample)
    metrics = run.details["output"]["metrics"]
    assert run.verdict == "safe"
    assert metrics["lowest_psnr_db"] == pytest.approx(expected, abs=1)
    assert metrics["lowest_region_psnr_db"] <= metrics["lowest_psnr_db"]


def test_an_overflow_in_each_half_is_named_and_force_upcast_hides_neither(overflowing):
    vae, folder = overflowing
    assert vae.config.force_upcast
    run = ns.trace(folder)
    assert run.verdict == "unsafe"
    blamed = {finding.module for finding in run.findings if finding.kind == "overflow"}
    assert {"encoder.down_blocks.1.resnets.0.conv2", "decoder.up_blocks.1.resnets.0.conv2"} <= blamed
    assert "force_upcast" in str(run)

    pictures = run.details["diffusion"]["pictures"]
    right, broken = (
        np.array(Image.open(io.BytesIO(base64.b64decode(pictures[side])))) for side in ("reference", "candidate")
    )
    assert right.std() > 10
    assert not broken.any()
    assert pictures["reference"] in report_html(run, include_text=True).replace("\\u002f", "/")
    assert pictures["reference"] not in report_html(run).replace("\\u002f", "/")


def test_a_small_ruined_region_fails_a_picture_that_is_fine_as_a_whole(tmp_path):
    vae = tiny.seeded(tiny.vae)
    spotted = copy.deepcopy(vae)

    def add_spot(module, inputs, picture):
        picture[..., 100:104, 40:44] += 0.4

    spotted.decoder.register_forward_hook(add_spot)
    photo(128).save(tmp_path / "photo.png")
    run = ns.diff(vae, spotted, data=tmp_path / "photo.png")
    assert run.details["output"]["metrics"]["lowest_psnr_db"] > 37
    assert run.verdict == "risky"
    assert "picture[0, :, 96:112, 32:48]" in " ".join(check.text for check in run.checks)


@torch.no_grad()
def test_a_fix_is_written_as_a_folder_that_holds_on_a_larger_picture(overflowing, tmp_path):
    vae, folder = overflowing
    plan = ns.plan(folder)
    assert (plan.met, plan.fixes[0].kind, plan.fixes[0].format) == (True, "rescale", "fp16")
    assert plan.bytes == plan.fp32_bytes / 2
    plan.save(tmp_path / "plan.json")
    assert ns.convert(folder, tmp_path / "fixed", plan=tmp_path / "plan.json").verdict == "safe"

    written = diffusers.AutoencoderKL.from_pretrained(tmp_path / "fixed", dtype=torch.float16)
    code = {}
    exec(plan.code, code)  # noqa: S102
    pixels = pixels_of(photo(96, seed=1))
    assert not copy.deepcopy(vae).half()(pixels.half()).sample.isfinite().any()
    for fixed in (written, code["apply"](copy.deepcopy(vae))):
        assert not fixed.config.force_upcast
        assert psnr(vae(pixels).sample, fixed(pixels.half()).sample) > 55
    assert str(tmp_path.parent) not in (tmp_path / "fixed" / "config.json").read_text()
    assert ns.diff(folder, tmp_path / "fixed").verdict == "safe"


def test_a_power_of_two_that_no_norm_undoes_is_a_fault():
    vae = tiny.seeded(tiny.vae)
    scaled = copy.deepcopy(vae)
    scaled.decoder.up_blocks[1].resnets[1].conv2.weight.data /= 8
    run = ns.diff(vae, scaled)
    assert (run.verdict != "safe", run.details["first_divergence"]) == (True, "decoder.up_blocks.1.resnets.1.conv2")


def test_another_scaling_factor_is_a_fault(tmp_path):
    folder = saved(tiny.seeded(tiny.vae), tmp_path / "a")
    assert ns.diff(folder, saved(tiny.seeded(lambda: tiny.vae(scaling_factor=0.1)), tmp_path / "b")).verdict == "unsafe"


@pytest.mark.parametrize("options", [{"variant": "fp16"}, {"safe_serialization": False}, {"max_shard_size": "20KB"}])
def test_every_way_to_save_a_model_gives_the_figures_of_the_model_in_memory(options, tmp_path):
    vae = tiny.seeded(tiny.vae)
    from_files = ns.trace(saved(vae, tmp_path / "vae", **options), input_size=16)
    assert from_files.details["output"] == ns.trace(vae, input_size=16).details["output"]
    assert vae.config.force_upcast


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_class_name": "MyOwnVae"}, "no class 'MyOwnVae'"),
        ({"_class_name": "DiffusionPipeline"}, "no class 'DiffusionPipeline' of the kind"),
        ({"layers_per_block": 2}, "the files lack"),
        ({"mid_block_add_attention": False}, "has no place for"),
        ({"layers_per_block": 10**6}, "more than 10,000 layers"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(change, message, tmp_path):
    config = saved(tiny.seeded(tiny.vae), tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(NumstabError, match=message):
        ns.trace(tmp_path)


def test_the_layers_to_keep_out_of_fp8_are_those_whose_weights_it_flushes(tmp_path):
    vae = tiny.seeded(tiny.vae)
    with torch.no_grad():
        for layer in (module for module in vae.modules() if isinstance(module, torch.nn.Conv2d | torch.nn.Linear)):
            layer.weight.copy_(layer.weight.to(torch.float8_e4m3fn).float())
        vae.decoder.conv_in.weight /= 100  # a norm follows
        vae.decoder.conv_in.bias /= 100
        vae.decoder.conv_out.weight.normal_(0, 1e-3)
        vae.decoder.conv_norm_out.weight *= 100
    run = ns.trace(vae, format="fp8_e4m3")
    to_keep = run.details["scheme"]["layers_to_keep"]
    assert run.verdict != "safe"
    assert "decoder.conv_out" in to_keep
    assert set(to_keep) <= {"decoder.conv_in", "decoder.conv_out"}
    assert "--keep decoder.conv_out" in str(run)
    assert "numstab quantize" not in str(run)
    assert ns.trace(vae, format="fp8_e4m3", keep=to_keep).verdict == "safe"


def test_an_fp16_variant_with_other_weights_is_not_cleared_by_the_fp32_files(tmp_path):
    vae = tiny.seeded(tiny.vae)
    saved(copy.deepcopy(vae).half(), saved(vae, tmp_path), variant="fp16")
    assert ns.trace(tmp_path, input_size=16).verdict == "safe"
    tiny.plant_large_stream(vae.decoder, 1e5)
    run = ns.trace(saved(vae.half(), tmp_path, variant="fp16"), input_size=16)
    assert (run.verdict, "fp16.safetensors" in str(run)) == ("risky", True)
    on_compare = ask(tmp_path, DiffRequest(SourceSpec(str(tmp_path)), None, format="fp16"))
    assert [run.verdict for run in on_compare.runs.values()] == ["risky"]
    assert ns.plan(tmp_path, input_size=16).met  # its fix is for the widest weights
