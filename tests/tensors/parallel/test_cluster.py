"""Scan and compare on a Dask cluster of two processes on loopback."""

import json
import os
import signal

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from safetensors.numpy import save_file

import numstab_core as ns
from numstab_core.tensors.parallel import chunks, cluster
from tests.browser.driving import free_port
from tests.cli.driving import numstab
from tests.files.writers import WRITERS

FORMATS = ["fp16", "fp8_e4m3", "nvfp4"]
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}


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
def checkpoint(tmp_path, monkeypatch):
    """Its large tensors each take several tasks."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 14)
    random = np.random.default_rng(0)
    tensors = {f"layers.{i}.weight": random.normal(0, 10.0**i, (301, 500)).astype("f4") for i in range(6)}
    save_file(tensors | {"bias": np.float16([1, np.nan])}, tmp_path / "a.safetensors")
    np.savez(tmp_path / "b.npz", **{name: values * np.float32(1.001) for name, values in tensors.items()})
    return tmp_path / "a.safetensors"


def assert_same(one, other):
    pd.testing.assert_frame_equal(one.table, other.table, check_exact=True)
    assert (one.verdicts, one.findings) == (other.verdicts, other.findings)


def test_the_workers_give_the_same_results_to_the_last_bit(checkpoint, scheduler, monkeypatch):
    pair = checkpoint, checkpoint.with_name("b.npz")
    scanned, compared = ns.scan(checkpoint, FORMATS), ns.compare(*pair)
    assert_same(ns.compare(*pair, scheduler=scheduler), compared)  # it reads a tensor here, to say how that differs
    monkeypatch.setattr("numstab_core.files.storage.stored.read_strided", None)  # so this process can read no value
    assert_same(ns.scan(checkpoint, FORMATS, scheduler=scheduler), scanned)
    assert len(ns.compare(checkpoint, checkpoint, treat_as="weights", scheduler=scheduler).table)
    printed = numstab("scan", checkpoint, "--formats", "nvfp4", "--scheduler", scheduler, "--json").stdout
    assert json.loads(printed)["verdicts"] == {"nvfp4": scanned.verdicts["nvfp4"]}


@pytest.mark.parametrize("name", WRITERS)
def test_workers_read_every_kind_of_file(name, scheduler, tmp_path):
    WRITERS[name](tmp_path / name)
    assert_same(ns.scan(tmp_path / name, scheduler=scheduler), ns.scan(tmp_path / name))


def test_a_path_that_workers_cannot_see_is_named(checkpoint, scheduler, monkeypatch):
    connect = cluster.Cluster.__init__
    monkeypatch.setattr(cluster.Cluster, "__init__", lambda *given: (checkpoint.unlink(), connect(*given))[1])
    with pytest.raises(ns.NumstabError, match=r"A worker cannot see .*a\.safetensors.*shared file system"):
        ns.scan(checkpoint, scheduler=scheduler)
    with pytest.raises(ns.NumstabError, match="in memory"):
        ns.scan({"w": np.ones(3)}, scheduler=scheduler)


def test_a_worker_that_is_killed_mid_scan_changes_nothing(checkpoint, client, scheduler):
    victims = list(client.run(os.getpid).values())[:1]

    def kill_one(share, _):
        if share and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    found = ns.scan(checkpoint, ["fp16", "bf16"], scheduler=scheduler, progress=kill_one)
    assert not victims
    assert_same(found, ns.scan(checkpoint, ["fp16", "bf16"]))


def test_no_scheduler_and_no_workers_are_clear_errors(checkpoint, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    monkeypatch.setattr(cluster, "WORKERLESS_SECONDS", 1)
    for address in (f"tcp://127.0.0.1:{free_port()}", "nonsense://127.0.0.1:x"):
        result = numstab("scan", checkpoint, "--scheduler", address)
        assert result.exit_code == 2
        assert result.stderr.startswith(f"numstab: No Dask scheduler answers at {address}.")
    with LocalCluster(n_workers=0, **LOOPBACK) as empty, pytest.raises(ns.NumstabError, match="has had no workers"):
        ns.scan(checkpoint, scheduler=empty.scheduler_address)
