"""Which of the files that are given at once open together."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from numstab_core.files.sources import layout
from numstab_core.files.sources.grouping import open_in_groups
from numstab_core.files.tensor import ReadOptions
from numstab_core.saved_results import split_results_and_tensors


@pytest.mark.parametrize(
    ("names", "steps_of_each"),
    [
        ("a.safetensors b.safetensors", [[None], [None]]),
        ("step_10.safetensors step_2.safetensors", [[2, 10]]),
        ("model.safetensors optimizer.safetensors config.json", [[None]]),
        ("m-00001-of-00002.safetensors m-00002-of-00002.safetensors", [[None]]),
        ("x.npy y.npy", [[None]]),
    ],
)
def test_files_group_by_their_names(names, steps_of_each, tmp_path, saved_runs):
    paths = [tmp_path / name for name in names.split()]
    for index, path in enumerate(paths):
        if path.suffix == ".safetensors":
            save_file({f"w{index}": np.ones(2, "f4")}, path)
        else:
            np.save(path, np.ones(2)) if path.suffix == ".npy" else path.write_text("{}")
    saved, rest = split_results_and_tensors([saved_runs["trace"], *paths])
    assert saved == [saved_runs["trace"]]
    sources = open_in_groups(rest, layout.find(rest), ReadOptions())
    assert [[checkpoint.step for checkpoint in source.checkpoints] for source in sources] == steps_of_each
