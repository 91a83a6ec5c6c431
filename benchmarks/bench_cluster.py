"""A scan and a trace on two Dask workers of one thread, against one, over loopback. It needs two idle cores."""

import pydoc_data.topics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from distributed import LocalCluster
from support.checkpoints import dense
from support.timing import best_of, print_table

import numstab_core as ns

MODEL = "distilbert/distilgpt2"
PROMPTS, WORDS = 1000, 24
GIGABYTES = 2


def cluster_of(workers):
    return LocalCluster(
        n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=50
    )


def write_prompts(path, count=PROMPTS):
    words = " ".join(pydoc_data.topics.topics.values()).split()
    path.write_text("\n".join(" ".join(words[start : start + WORDS]) for start in range(0, count * WORDS, WORDS)))
    return path


def one_and_two(name, repeats, work, one, two):
    on_one, on_two = (partial(work, scheduler=cluster.scheduler_address) for cluster in (one, two))
    start = time.thread_time()
    times = best_of(repeats, one=on_one, two=on_two)
    here = (time.thread_time() - start) / (2 * repeats)
    return name, *(f"{seconds:.1f} s" for seconds in (*times.values(), here)), f"{times['one'] / times['two']:.2f}"


def plain_passes(prompts):
    """The seconds that plain torch takes for these prompts on one thread."""
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    start = time.perf_counter()
    with torch.no_grad():
        for prompt in prompts:
            model(**tokenizer(prompt, return_tensors="pt"))
    return time.perf_counter() - start


def plain_torch(prompts, one, two):
    """What this machine's second core gives to work that needs no sharing out: each worker runs half the prompts."""

    def slowest(cluster, share):
        with cluster.get_client() as client:
            return max(client.run(plain_passes, share).values())

    on_one, on_two = slowest(one, prompts), slowest(two, prompts[::2])
    return "plain torch, for comparison", f"{on_one:.1f} s", f"{on_two:.1f} s", "", f"{on_one / on_two:.2f}"


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, cluster_of(1) as one, cluster_of(2) as two:
        checkpoint, prompts = dense(Path(folder, "model"), GIGABYTES), write_prompts(Path(folder, "prompts.txt"))
        tasks = {
            f"scan of {GIGABYTES} GB": (3, partial(ns.scan, checkpoint, "fp16,int8:channel")),
            f"trace of {PROMPTS:,} prompts": (1, partial(ns.trace, MODEL, data=prompts)),
        }
        warm_up = write_prompts(Path(folder, "few.txt"), 32)
        for cluster in (one, two):  # so that the workers have imported everything
            ns.trace(MODEL, data=warm_up, scheduler=cluster.scheduler_address)
        rows = [one_and_two(name, *task, one, two) for name, task in tasks.items()]
        rows.append(plain_torch(prompts.read_text().splitlines()[:200], one, two))
        headers = "task", "one", "two", "of that, on the starting machine", "ratio"
        print_table("Two workers against one (target: 1.7 times as fast)", headers, rows)
