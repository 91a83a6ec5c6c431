import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.vllm import worker


@pytest.fixture(scope="session")
def loaded_by_vllm(tmp_path_factory):
    """Gives the format of each layer of a folder, as vLLM loads it. vLLM patches transformers, so it runs apart."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, worker.start, (tmp_path_factory.mktemp("vllm"),)) as process:
        yield lambda folder: process.submit(worker.formats_in, folder).result()
