"""Whole pipelines and lone denoisers. The pipeline's own call, in plain torch, gives the expected values."""

import copy
import json
import math

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import numstab_core as ns
from numstab_core.base.errors import NumstabError
from tests.diffusion import tiny
from tests.files.sources.mock_hub import MockHub

PROMPT = "a cat"
FAULTY_TIMESTEP = 499  # the third of the six


def drawn(pipeline, seed=0, steps=6):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(seed)
    return pipeline(PROMPT, num_inference_steps=steps, generator=generator, output_type="np").images[0]


def rms(expected, given):
    return math.sqrt(np.square(expected - given).mean())


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    pipeline = tiny.seeded(tiny.stable_diffusion)
    tiny.plant_overflow_at(pipeline.unet, FAULTY_TIMESTEP)
    tiny.plant_large_stream(pipeline.vae.decoder, 3e5)
    return pipeline, saved(pipeline, tmp_path_factory.mktemp("pipeline") / "faulty")


@pytest.mark.parametrize("make", [tiny.sdxl, tiny.flux, tiny.dit, tiny.ddim])
def test_a_healthy_pipeline_is_safe_in_fp16(make, tmp_path):
    size = {"input_size": 32} if make is tiny.flux else {}
    run = ns.trace(saved(tiny.seeded(make), tmp_path), recipe="load", **size)
    assert run.verdict == "safe"
    assert len(run.details["diffusion"]["steps"]) == 6 + 3
    assert 0 < run.details["output"]["metrics"]["drift"] < 0.02  # with other noise it would be about 0.2


@pytest.mark.parametrize("make", [tiny.unet, tiny.flux_transformer, tiny.dit_transformer])
def test_a_lone_denoiser_runs_at_every_level_of_noise_on_made_up_inputs(make, tmp_path):
    run = ns.trace(saved(tiny.seeded(make), tmp_path), input_size=64)
    assert run.verdict == "safe"
    assert "made-up inputs" in str(run)
    assert [round(step["timestep"]) for step in run.details["diffusion"]["steps"]] == [999, 799, 599, 400, 200, 0]


def test_an_overflow_at_one_timestep_is_named_beside_one_in_the_vae(faulty):
    run = ns.trace(faulty[1], PROMPT)
    assert run.verdict == "unsafe"
    blamed = {finding.module for finding in run.findings if finding.kind == "overflow"}
    assert {"unet.down_blocks.0.resnets.0.time_emb_proj", "vae.decoder.up_blocks.1.resnets.0.conv2"} <= blamed
    steps = run.details["diffusion"]["steps"]
    assert [step["timestep"] for step in steps if math.isnan(step["sqnr_db"])] == [FAULTY_TIMESTEP]
    assert f"only at timestep {FAULTY_TIMESTEP}" in str(run)
    assert run.details["diffusion"]["pictures"]["not_finite"] == 1


def on_other_noise(pipeline, dtype):
    noise = torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(7)).to(dtype)
    return pipeline("two dogs", num_inference_steps=6, latents=noise, output_type="np").images[0]


def test_one_fix_mends_both_components(faulty):
    pipeline, folder = faulty
    plan = ns.plan(folder, PROMPT)
    assert (plan.met, plan.fixes[0].format) == (True, "fp16")
    assert {name.split(".")[0] for name in plan.fixes[0].modules} == {"unet", "vae"}

    expected = on_other_noise(pipeline, torch.float32)
    assert np.isnan(on_other_noise(copy.deepcopy(pipeline).to(torch.float16), torch.float16)).all()
    passing = [fix for fix in plan.fixes if fix.met and fix.format == "fp16"]
    assert {fix.kind for fix in passing} == {"rescale", "keep"}
    for fix in passing:
        code = {}
        exec(fix.code, code)  # noqa: S102
        assert rms(expected, on_other_noise(code["apply"](copy.deepcopy(pipeline)), torch.float16)) < 0.01
    with pytest.raises(NumstabError, match="Use its code instead"):  # at other timesteps, the norm's epsilon matters
        ns.convert(folder, folder.with_name("fixed"), plan=plan)


def test_a_fixed_pipeline_is_a_whole_folder_with_its_safety_checker(tmp_path):
    pipeline = tiny.seeded(tiny.stable_diffusion)
    tiny.plant_large_stream(pipeline.vae.decoder, 3e5)
    folder = saved(pipeline, tmp_path / "original")
    tiny.text_encoder().save_pretrained(folder / "safety_checker")
    index = json.loads((folder / "model_index.json").read_text())
    index["safety_checker"] = ["stable_diffusion", "StableDiffusionSafetyChecker"]
    (folder / "model_index.json").write_text(json.dumps(index))

    plan = ns.plan(folder, PROMPT)
    assert "Not run: its safety_checker" in plan.evidence
    assert ns.convert(folder, tmp_path / "fixed", plan=plan, inputs=PROMPT).verdict == "safe"
    for name in ("model_index.json", "safety_checker/model.safetensors", "scheduler/scheduler_config.json"):
        assert (tmp_path / "fixed" / name).read_bytes() == (folder / name).read_bytes()
    written = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "fixed", dtype=torch.float16, safety_checker=None)
    assert rms(on_other_noise(pipeline, torch.float32), on_other_noise(written, torch.float16)) < 0.01


def test_the_sampled_pictures_are_those_of_each_pipelines_own_loop():
    pipeline = tiny.seeded(tiny.stable_diffusion)
    other = copy.deepcopy(pipeline)
    other.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config, prediction_type="v_prediction")
    run = ns.diff(pipeline, other, PROMPT)
    expected = max(rms(drawn(pipeline, *how), drawn(other, *how)) for how in [(0, 6), (1, 3)])
    assert run.details["output"]["metrics"]["drift"] == pytest.approx(expected, rel=1e-3)
    assert run.details["output"]["sqnr_db"] > 100  # every single call agrees
    assert run.verdict != "safe"
    assert "scheduler is not the reference's: it differs in its prediction_type" in str(run)
    assert "Only rounding" not in str(run)


def test_a_setting_that_only_the_loop_reads_is_never_cleared(tmp_path):
    folder = saved(tiny.seeded(tiny.vae), tmp_path / "a")
    other = tiny.seeded(lambda: tiny.vae(latents_mean=[0.1] * 4, latents_std=[1.1] * 4, force_upcast=False))
    run = ns.diff(folder, other)
    assert (run.verdict, "latents_mean" in str(run)) == ("risky", True)
    assert ns.diff(folder, tiny.seeded(lambda: tiny.vae(force_upcast=False))).verdict == "safe"


def test_a_loop_that_overflows_between_its_calls_is_told_from_its_models():
    class ThroughLargeValues(diffusers.DDIMScheduler):
        def step(self, prediction, *args, **kwargs):
            return super().step(prediction * 2.0**17 / 2.0**17, *args, **kwargs)

    pipeline = tiny.seeded(lambda: tiny.stable_diffusion(ThroughLargeValues(steps_offset=1, clip_sample=False)))
    assert np.isnan(drawn(copy.deepcopy(pipeline).to(torch.float16))).all()
    run = ns.trace(pipeline, PROMPT)
    assert run.verdict == "unsafe"
    assert "100% of the picture is NaN" in str(run)
    assert "scheduler" in str(run)


def test_a_pipeline_that_starts_from_a_picture_takes_the_users(tmp_path):
    parts = tiny.seeded(tiny.stable_diffusion).components
    pipeline = diffusers.StableDiffusionImg2ImgPipeline(**parts, requires_safety_checker=False)
    Image.linear_gradient("L").save(tmp_path / "ramp.png")
    own, built_in = (ns.trace(pipeline, PROMPT, image=image) for image in (tmp_path / "ramp.png", None))
    assert own.details["diffusion"]["pictures"]["reference"] != built_in.details["diffusion"]["pictures"]["reference"]


@pytest.mark.parametrize(
    "change",
    [{"_class_name": ["own", "OwnPipeline"]}, {"unet": ["own", "OwnUnet"]}, {"tokenizer": ["transformers", "Trainer"]}],
)
def test_no_class_comes_from_the_folder(change, faulty, tmp_path):
    folder = saved(faulty[0], tmp_path / "pipeline")
    for place in (folder, folder / "unet"):
        (place / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(NumstabError, match="never runs a model's own code"):
        ns.trace(folder)
    assert not (tmp_path / "ran").exists()


def test_a_pipeline_on_the_hub_is_fetched_without_its_single_file_copy(tmp_path, monkeypatch):
    remote = saved(tiny.seeded(tiny.dit), tmp_path / "remote")
    for name in ("whole.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors"):
        (remote / name).write_bytes(b"never read")
    with MockHub(remote) as hub:
        hub.stand_in(monkeypatch, tmp_path / "cache")
        assert ns.trace("org/pipeline").verdict == "safe"
        assert ns.trace("hf.co/org/pipeline/tree/main/vae", input_size=16).verdict == "safe"
    weights = {name for name in hub.fetched if name.endswith(".safetensors")}
    assert weights == {f"{name}/diffusion_pytorch_model.safetensors" for name in ("vae", "transformer")}
