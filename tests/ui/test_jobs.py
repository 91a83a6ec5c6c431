import gc
import threading
import weakref

import numpy as np
import pytest

import numstab_core as ns
from numstab_core.ui.state.jobs import Job


@pytest.mark.parametrize("ending", ["cancelled", ns.NumstabError, MemoryError])
def test_a_job_that_does_not_finish_lets_go_of_its_memory_and_threads(ending):
    held = []

    def work(progress):
        tensors = {"w": np.ones(1 << 22)}
        tensors["cycle"] = tensors  # as a model's hooks and its tracer make
        held.append(weakref.ref(tensors["w"]))

        def stop(*report):
            job.cancelled = ending == "cancelled"
            progress(*report)
            raise ending("no luck")

        ns.scan(tensors, progress=stop)

    job, threads = Job("Scanning", work, pytest.fail), set(threading.enumerate())
    gc.disable()
    try:
        job.thread.start()
        job.thread.join()
        assert held[0]() is None
    finally:
        gc.enable()
    assert set(threading.enumerate()) <= threads
    assert job.error is None if ending == "cancelled" else "no luck" in job.error
