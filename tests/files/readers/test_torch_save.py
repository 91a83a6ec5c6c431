import argparse
import collections
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import numstab_core as ns
from tests.files.reading import EVERY_TYPE, assert_holds, read, sample


@pytest.fixture(params=["zip", "legacy", "protocol 5"])
def saved(request, tmp_path):
    options = {"legacy": {"_use_new_zipfile_serialization": False}, "protocol 5": {"pickle_protocol": 5}}

    def save(value, name="model.pt"):
        torch.save(value, tmp_path / name, **options.get(request.param, {}))
        return tmp_path / name

    return save


def rewritten(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_name("new.pt"), "w", compression) as new:
        for name in old.namelist():
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return path.with_name("new.pt")


def test_every_float_type(saved):
    assert_holds(saved(EVERY_TYPE), EVERY_TYPE)


def test_views_keep_their_offsets_and_strides(saved):
    base = sample(6, 8, 4)
    views = {"slice": base[2:, 1::3], "permuted": base[1].T, "scalar": base[5, 7, 3], "wide": base[0, 0].expand(9, 4)}
    assert_holds(saved(views), views)


def test_a_training_checkpoint_with_arbitrary_objects(saved):
    model = torch.nn.Sequential(collections.OrderedDict(fc=torch.nn.Linear(3, 2)))
    optimizer = torch.optim.Adam(model.parameters())
    model(sample(3)).sum().backward()
    optimizer.step()
    odd = {
        "args": argparse.Namespace(lr=0.1, mean=sample(2)),
        "config": OmegaConf.create({"a": {"b": [1, 2]}}),
        "rng": [np.random.RandomState(0).get_state(), random.getstate(), torch.get_rng_state()],
        "history": collections.defaultdict(list, loss=[np.float64(0.5)]),
        "table": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "set": {1, frozenset([2])},
    }
    odd["itself"] = odd
    expected = {f"model.{name}": value for name, value in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        expected |= {f"optimizer.state.{index}.{key}": value for key, value in state.items()}
    path = saved({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "odd": odd}, "last.ckpt")
    assert_holds(path, expected | {"odd.args.mean": sample(2), "odd.table": odd["table"]})


def test_a_whole_module_is_named_as_its_state_dict(saved):
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 3), torch.nn.BatchNorm1d(2))
    model.register_buffer("offset", sample(2))
    assert_holds(saved(model), {n: v for n, v in model.state_dict().items() if v.is_floating_point()})
    assert ns.scan(saved(model)).table.set_index("name")["role"]["offset"].iloc[0] == "buffer"


class Subclass(torch.Tensor):
    pass


def test_lists_bare_tensors_parameters_and_subclasses(saved):
    assert_holds(saved(sample(4), "Grad Norm.PT"), {"Grad Norm": sample(4)})
    parameter = torch.nn.Parameter(sample(2))
    parameter.note = "kept"
    path = saved([parameter, (sample(3).as_subclass(Subclass),)])
    assert_holds(path, {"0": sample(2), "1.0": sample(3)})


def test_tied_tensors_count_once_but_slices_of_one_storage_do_not(saved):
    weight = sample(4, 6)
    tensors, skipped = read(saved({"a": weight, "same": weight, "turned": weight.T, "half": weight[:2]}))
    assert list(tensors) == ["a", "half"]
    assert [reason.startswith("tied to a") for reason in skipped.values()] == [True, True]


def test_what_cannot_be_measured_is_listed_with_its_reason(saved):
    odd = {
        "integer": torch.arange(3),
        "empty": torch.zeros(0, 2),
        "no data": torch.empty(5, device="meta"),
        "sparse": sample(2, 2).to_sparse(),
        "complex": torch.ones(2, dtype=torch.complex64),
    }
    tensors, skipped = read(saved(odd | {"w": sample(2)}))
    assert list(tensors) == ["w"]
    assert [name in skipped[name] for name in odd] == [True] * 5


def test_names_that_collide_are_both_kept(saved):
    assert_holds(saved({"a.b": sample(2), "a": {"b": sample(3)}}), {"a.b": sample(2), "a.b (2)": sample(3)})


def test_no_code_in_the_file_is_run(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    assert_holds(saved({"trap": Trap(), "w": sample(2)}), {"w": sample(2)})
    assert not (tmp_path / "sprung").exists()


def test_cuda_tags_compression_and_big_endian_data(tmp_path):
    torch.save({"w": sample(50, 4)}, path := tmp_path / "m.pt")

    def on_cuda(name, data):
        return data.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:3") if name.endswith(".pkl") else data

    def big_endian(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "<f4").astype(">f4").tobytes()
        return b"big" if name.endswith("byteorder") else data

    assert b"cuda:3" in rewritten(path, on_cuda).read_bytes()
    for changed in ({"change": on_cuda}, {"change": big_endian}, {"compression": zipfile.ZIP_DEFLATED}):
        assert_holds(rewritten(path, **changed), {"w": sample(50, 4)})


def test_a_missing_or_short_storage_is_named(tmp_path):
    torch.save({"w": sample(50)}, path := tmp_path / "m.pt")
    with pytest.raises(ns.NumstabError, match=r"new\.pt is cut off or damaged: the data of w is missing"):
        ns.scan(rewritten(path, lambda name, data: None if "/data/" in name else data))
    with pytest.raises(ns.NumstabError, match="w needs 200 bytes, but 100"):
        ns.scan(rewritten(path, lambda name, data: data[:100] if "/data/" in name else data))


def test_a_view_that_claims_a_trillion_elements_is_refused(saved):
    with pytest.raises(ns.NumstabError, match=r"claim 4\.00 TB.*huge"):
        ns.scan(saved({"huge": sample(1).expand(10**6, 10**6), "w": sample(2)}))


def test_nesting_is_limited_and_repeats_cost_nothing(saved):
    deep, doubled = sample(2), [sample(2)]
    for _ in range(101):
        deep = [deep]
    for _ in range(60):
        doubled = [doubled, doubled]
    with pytest.raises(ns.NumstabError, match="101 levels deep; the limit is 100"):
        ns.scan(saved(deep))
    assert len(read(saved(doubled))[0]) == 1


def test_a_plain_pickle_opens_under_the_name_of_a_checkpoint(tmp_path):
    (tmp_path / "x.pt").write_bytes(pickle.dumps({"a": np.ones(50)}))
    assert_holds(tmp_path / "x.pt", {"a": np.ones(50)})
