"""A small model's weights are converted once for all its batches, and that changes no figure."""

import pytest
import torch

import numstab_core as ns
from numstab_core.backends.torch import memory
from numstab_core.backends.torch.weights import fast_product, kept_weights

DTYPES = [torch.float16, torch.float64, torch.bfloat16]


@pytest.mark.parametrize("format", ["fp16", "int4:group32"])
def test_keeping_them_saves_conversions_and_changes_nothing(format, monkeypatch):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
    batches = list(torch.randn(12, 4, 256))
    conversions = []
    converted = kept_weights.KeptWeights.converted

    def counting(kept, source, how, size, convert):
        return converted(kept, source, how, size, lambda: conversions.append(how) or convert())

    monkeypatch.setattr(kept_weights.KeptWeights, "converted", counting)
    with_kept, few = ns.trace(model, batches, format), len(conversions)
    monkeypatch.setattr(memory, "KeptWeights", lambda room: kept_weights.KeptWeights(0))
    without = ns.trace(model, batches, format)
    assert len(conversions) - few >= few + 2 * (len(batches) - 1)
    assert (with_kept.details, with_kept.findings) == (without.details, without.findings)


def test_it_keeps_no_more_than_it_has_room_for_and_tells_conversions_apart():
    kept, weight = kept_weights.KeptWeights(room=24), torch.arange(4.0)
    results = [
        kept.converted(weight, dtype, 4 * dtype.itemsize, lambda dtype=dtype: weight.to(dtype)) for dtype in DTYPES * 2
    ]
    assert [result.dtype for result in results] == DTYPES * 2
    assert [first is second for first, second in zip(results[:3], results[3:], strict=True)] == [True, False, True]


def test_only_what_the_present_run_has_not_used_gives_way():
    kept, weight = kept_weights.KeptWeights(room=32), torch.arange(4.0)

    def copy(name):
        return kept.converted(weight, name, 16, weight.clone)

    shared, unused = copy("shared"), copy("unused")
    kept.start_run()
    assert copy("shared") is shared
    assert copy("new") is copy("new")
    assert copy("unused") is not unused
    assert copy("shared") is shared


def test_onednn_never_gets_a_weight_with_gaps_between_its_rows(monkeypatch):
    left, weight, given = torch.randn(256, 128), torch.randn(1024, 512)[:, :128], []
    monkeypatch.setattr(fast_product, "_HAS_ONEDNN", True)
    monkeypatch.setattr(fast_product, "onednn_linear", lambda inputs, weight: given.append(weight) or inputs @ weight.T)
    torch.testing.assert_close(fast_product.fast_product(left, weight.T), left @ weight.T, atol=1e-4, rtol=1e-4)
    assert [each.is_contiguous() for each in given] == [True]
