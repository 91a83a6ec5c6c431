"""Model runs on a Dask cluster of two processes on loopback give what one machine gives."""

import json
import os
import signal

import pandas as pd
import pytest
import torch
import transformers
from distributed import Client, LocalCluster

import numstab_core as ns
from numstab_core.models.sources import cluster_workers
from tests.analyses.onnx.test_quantise_graphs import TOKENS, mlp
from tests.cli.driving import numstab
from tests.models import tiny
from tests.tensors.parallel.test_cluster import LOOPBACK

SCRIPT = """
import os, torch
def build():
    with open("opened.txt", "a") as log:
        print(os.getpid(), file=log)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    if os.path.exists("other"):
        model[0].bias.data += 0.1
    return model, [torch.randn(4, 16) * (1e5 if number == 37 else 1) for number in range(64)]
"""


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as local,
        Client(local, set_as_default=False) as own,
    ):
        yield own


@pytest.fixture
def scheduler(client):
    return client.scheduler.address


@pytest.fixture
def script(tmp_path, monkeypatch):
    """It has a relative path, which the workers must find too."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(SCRIPT)
    return "model.py:build"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny.saved(folder, transformers.LlamaForCausalLM, **tiny.FOR_TEXT)
    return folder


@pytest.fixture
def prompts(tmp_path):
    return tiny.lines(tmp_path / "prompts.txt", tiny.words(24, length=12))


def assert_same(one, other):
    pd.testing.assert_frame_equal(one.table, other.table, check_exact=True)
    assert (one.verdicts, one.findings, one.details) == (other.verdicts, other.findings, other.details)


def test_each_worker_opens_the_model_once_and_the_one_bad_batch_is_found(script, client, scheduler, tmp_path):
    on_cluster = ns.trace(script, scheduler=scheduler)
    openers = (tmp_path / "opened.txt").read_text().split()
    assert len(openers) == len(set(openers)) > 1
    assert (on_cluster.verdict, on_cluster.details["data"]["blamed"][0]["number"]) == ("unsafe", 38)
    assert_same(on_cluster, ns.trace(script))
    assert not any(client.run(lambda: len(cluster_workers._OPEN)).values())


def test_a_language_model_gets_the_same_trace_plan_and_diff(llama, prompts, scheduler, tmp_path):
    for format in ("bf16", "W8A8"):
        assert_same(*(ns.trace(llama, None, format, data=prompts, scheduler=where) for where in (scheduler, None)))
    plans = (ns.plan(llama, None, "bf16", data=prompts, scheduler=where) for where in (scheduler, None))
    assert len({plan.to_json() for plan in plans}) == 1

    ns.convert(llama, half := tmp_path / "half", "bf16")
    for options in ({"candidate": half}, {"itself": "cached"}):
        assert_same(*(ns.diff(llama, data=prompts, scheduler=where, **options) for where in (scheduler, None)))
    printed = numstab("diff", llama, half, "--data", prompts, "--scheduler", scheduler, "--json").stdout
    assert json.loads(printed)["output"] == ns.diff(llama, half, data=prompts).details["output"]


def test_the_workers_round_the_layers_to_the_same_bytes(llama, prompts, scheduler, tmp_path, monkeypatch):
    graph = mlp(tmp_path / "m.onnx", outlier=40)

    def write(name, scheduler):
        ns.quantize(llama, tmp_path / name, "int4:group16,int8:channel", bits=7, data=prompts, scheduler=scheduler)
        ns.quantize(graph, tmp_path / f"{name}.onnx", "int8:channel", inputs=TOKENS, scheduler=scheduler)
        return [path.read_bytes() for path in (tmp_path / name / "model.safetensors", tmp_path / f"{name}.onnx")]

    here = write("here", None)
    monkeypatch.setattr(
        "numstab_core.analyses.quantize.modules.layer_scoring._grid", None
    )  # so this process can round nothing
    assert write("there", scheduler) == here


def test_a_worker_that_is_killed_costs_only_its_batches(script, client, scheduler):
    victims = list(client.run(os.getpid).values())[:1]

    def kill_one(share, activity):
        if "So far" in activity and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    run = ns.trace(script, format="bf16", scheduler=scheduler, progress=kill_one)
    assert not victims
    assert_same(run, ns.trace(script, format="bf16"))


def test_a_worker_with_other_weights_gives_no_verdict(script, scheduler, tmp_path, monkeypatch):
    connect = cluster_workers.Cluster.__init__
    monkeypatch.setattr(
        cluster_workers.Cluster, "__init__", lambda *given: ((tmp_path / "other").touch(), connect(*given))[1]
    )
    with pytest.raises(ns.NumstabError, match="gives another output than here"):
        ns.trace(script, scheduler=scheduler)


def test_a_model_in_memory_is_refused(llama, scheduler, tmp_path):
    module, x = torch.nn.Linear(4, 4), torch.ones(1, 4)
    for analyse in (
        lambda: ns.trace(module, x, scheduler=scheduler),
        lambda: ns.plan(module, x, scheduler=scheduler),
        lambda: ns.diff(llama, module, scheduler=scheduler),
        lambda: ns.quantize(
            transformers.AutoModel.from_pretrained(llama), tmp_path / "out", bits=5, scheduler=scheduler
        ),
    ):
        with pytest.raises(ns.NumstabError, match="this one is in memory"):
            analyse()
