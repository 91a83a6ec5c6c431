"""`make test-floors`: installs the oldest releases that pyproject.toml allows, and runs the tests that apply there."""

import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
RECENT_EXTRAS = ("diffusers", "peft", "quantize")
TOOLS = ("gfloat", "hypothesis", "omegaconf", "playwright", "polygraphy", "pytest")  # as requirements-dev.txt pins them
# What else the tests import, in releases that accept the floors.
OF_THAT_TIME = """accelerate==1.10.1 bitsandbytes==0.48.2 compressed-tensors==0.12.2 flax==0.10.6 jax==0.6.2
keras==3.10.0 onnx-ir==0.1.11 onnxscript==0.5.4 peft==0.17.1 scipy==1.15.3""".split()

# Under tests/. Those of the features that are refused there are not among them, nor the slowest.
TESTED = """backends charts cli/test_checks.py cli/test_scan.py files analyses/gradcheck/test_check.py
analyses/gradcheck/test_expression.py analyses/diff analyses/plan/test_plan.py
analyses/onnx/test_diff_graphs.py analyses/onnx/test_fix_graphs.py analyses/onnx/test_trace_graphs.py
models/sources analyses/quantize/test_schemes.py analyses/stability models/tasks
analyses/trace/test_failures.py analyses/trace/test_trace.py analyses/trace/test_unusual_models.py numerics
pages/test_home.py pages/test_training.py released results rules tensors test_loading.py test_versions.py
training""".split()
LEFT_OUT = {
    "the feature is refused": [
        "analyses/diff/test_diff.py::test_a_cache_agrees_",
        "analyses/diff/test_diff.py::test_a_gguf_file_",
        "analyses/diff/test_diff.py::test_a_quantised_folder_",
        "analyses/diff/test_diff.py::test_a_state_space_model_",
        "analyses/diff/test_diff.py::test_real_models_raise_no_alarm[how2-google",
        "analyses/diff/test_diff.py::test_real_models_raise_no_alarm[how2-sentence",
        "analyses/diff/test_diff.py::test_wrong_weights_in_a_quantised_folder_",
        "models/sources/test_other_layouts.py::test_an_adapter_",
        "models/sources/test_other_layouts.py::test_a_missing_library_",
    ],
    "the old library cannot make the test's input": [
        "backends/test_cuda_emulation.py::test_grouped_mm_",
        "files/quantised/test_by_their_writers.py",
        "files/sources/test_layout.py::test_safetensors_of_every_type",
        "models/sources/test_other_layouts.py::test_mamba_2_",
        "analyses/quantize/test_schemes.py::test_each_expert_",
        "models/tasks/test_tasks.py::test_detection_",
        "pages/test_home.py::test_a_config_with_too_few_layers_",
        "pages/test_home.py::test_a_run_never_speaks_",
        "pages/test_home.py::test_every_result_is_out_of_date_",
        "pages/test_home.py::test_the_cards_have_the_kl_",
    ],
    "the old compressed-tensors, which gives the expected values, has other presets": [
        "analyses/quantize/test_schemes.py::test_the_kl_is_within_a_tenth_of_the_librarys_own_run[MXFP4",
        "analyses/quantize/test_schemes.py::test_weights_are_rounded_as_compressed_tensors_",
    ],
    "the dumps of the old GPT-2 with its two attention kernels are judged risky": [
        "tensors/test_compare_dumps.py::test_a_sound_run_is_safe_and_a_planted_relu_is_the_one_fault[how2]",
    ],
}


def floors() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (own for name, own in project["optional-dependencies"].items() if name not in ("all", *RECENT_EXTRAS))
    ranges = (requirement for own in (project["dependencies"], *extras) for requirement in own)
    return [requirement.partition(",")[0].replace(">=", "==") for requirement in ranges]


def install() -> int:
    tools = [pin for pin in (ROOT / "requirements-dev.txt").read_text().splitlines() if pin.split("==")[0] in TOOLS]
    return subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *floors(), *tools, *OF_THAT_TIME])


def test(*arguments: str) -> int:
    """`arguments` are pytest's. If they name tests, only those are run."""
    named = any(argument.startswith("tests/") for argument in arguments)
    places = (place for own in LEFT_OUT.values() for place in own)
    options = [f"--deselect=tests/{place}" if "::" in place else f"--ignore=tests/{place}" for place in places]
    chosen = [] if named else [f"tests/{place}" for place in TESTED]
    return subprocess.call([sys.executable, "-m", "pytest", *options, *chosen, *arguments], cwd=ROOT)


if __name__ == "__main__":
    sys.exit({"install": install, "test": test}[sys.argv[1]](*sys.argv[2:]))
