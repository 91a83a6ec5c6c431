import gc
import os
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SLOW = (
    "audit/",
    "pages/",
    "analyses/diff/test_own_files.py",
    "analyses/test_on_a_cluster.py",
    "diffusion/test_pipelines.py",
    "gguf_files/test_judging.py",
    "rules/test_one_judge_of_folders.py",
    "training/recording/test_stacks.py",
)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """The imported frameworks are millions of objects, which each collection would visit."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """The dashboard's recent results must not be mixed with the developer's."""
    os.environ["NUMSTAB_RESULTS"] = str(tmp_path_factory.mktemp("results"))


@pytest.fixture(scope="session", autouse=True)
def without_llama_cpp():
    """Only a test that asks for `llama_cpp` gets it, whatever is on the developer's PATH."""
    os.environ["NUMSTAB_LLAMA_CPP"] = "none"


@pytest.fixture
def llama_cpp(monkeypatch):
    """Has numstab find llama.cpp, and gives the folder of its programs."""
    folder = os.environ.get("NUMSTAB_TEST_LLAMA_CPP")
    if not folder:
        pytest.skip("It needs llama.cpp, which `make test-runtimes` installs.")
    monkeypatch.setenv("NUMSTAB_LLAMA_CPP", folder)
    return Path(folder, "bin")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "llama_cpp" in item.fixturenames:
            item.add_marker("runtimes")
        elif "hub_model" in item.fixturenames:
            item.add_marker("models")
        elif "browser" in item.fixturenames:
            item.add_marker("browser")
        elif item.nodeid.removeprefix("tests/").startswith(SLOW) and not item.get_closest_marker("runtimes"):
            item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI has a browser and the Hub, so a skip there means that something went untested."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def hub_model():
    """Gives the folder of a model from the Hugging Face Hub, or skips."""
    from huggingface_hub import snapshot_download

    def fetch(model_id, *files):
        try:
            return snapshot_download(
                model_id, allow_patterns=list(files) or ["model.safetensors", "*.json", "*.txt", "*.model"]
            )
        except Exception as error:
            pytest.skip(f"{model_id} cannot be fetched from the Hugging Face Hub: {error}")

    return fetch


@pytest.fixture(scope="session")
def saved_runs(tmp_path_factory):
    from tests.runs import one_of_each

    return one_of_each(tmp_path_factory.mktemp("runs"))


@pytest.fixture
def stall(tmp_path_factory, monkeypatch):
    """`stall("answer")` or `stall("follow_up")` holds up such jobs, until the file that it gives is made."""
    from tests.service.stand_ins import after

    gate = tmp_path_factory.mktemp("stall") / "gate"

    def begin(name):
        monkeypatch.setattr(f"numstab_core.service.working.handlers.{name}", partial(after, gate, name))
        return gate

    yield begin
    gate.touch()
