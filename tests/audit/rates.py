"""Runs the audit on new seeds and prints its rates: `python -m tests.audit.rates [CASES [FIRST_SEED]]`.

Half of the cases are the healthy twins of the others.
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.audit.asking import audited
from tests.audit.cases import case_of
from tests.audit.training import TrainingCase, audited_training, training_case_of

MOST_FALSE_ALARMS = 0.02  # of the twins


def result_of(case):
    with tempfile.TemporaryDirectory() as folder:
        result = (audited_training if isinstance(case, TrainingCase) else audited)(case, Path(folder))
    if result.is_false_safe or (case.is_twin and not result.is_cleared):
        print("False safe:" if result.is_false_safe else "False alarm:", case, result.words, flush=True)
    return result


def main(count=3000, first_seed=None):
    first_seed = int(time.time()) if first_seed is None else first_seed
    seeds = range(first_seed, first_seed + count // 2)
    has_failed = report([case_of(seed) for seed in seeds], "models")
    return report([training_case_of(seed) for seed in seeds[: len(seeds) // 5]], "training runs") or has_failed


def report(faulty, noun):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(result_of, [*faulty, *(case.twin for case in faulty)], chunksize=5))
    twins = results[len(faulty) :]
    false_safes = sum(result.is_false_safe for result in results)
    false_alarms = sum(not result.is_cleared for result in twins)
    print(f"Seeds from {faulty[0].seed}: {len(faulty):,} faulty {noun} and as many twins.")
    print(f"False safe: {false_safes} of the {sum(result.is_ruined for result in results):,} that are ruined.")
    print(f"False alarms: {false_alarms} of the twins, or {false_alarms / len(twins):.1%}.")
    return int(false_safes > 0 or false_alarms > MOST_FALSE_ALARMS * len(twins))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
