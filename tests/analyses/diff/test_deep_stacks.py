import torch
from torch import nn

import numstab_core as ns
from numstab_core.backends.torch.pairing import activation_patching
from numstab_core.backends.torch.pairing.sample_index import SampleIndex

WIDTH = 16


class Block(nn.Module):
    def __init__(self, names):
        super().__init__()
        layers = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
        for name, layer in zip(names, layers, strict=True):
            self.add_module(name, layer)

    def forward(self, x):
        y = x
        for layer in self.children():
            y = layer(y)
        return x + y


def stack(depth, name, names_in_a_block):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module(name, nn.Sequential(*(Block(names_in_a_block) for _ in range(depth))))
    return model.eval()


def test_pairing_by_behaviour_takes_work_in_proportion_to_the_modules(monkeypatch):
    comparisons = []

    def counting(first, second, likeness_db=activation_patching.likeness_db):
        comparisons[-1] += 1
        return likeness_db(first, second)

    monkeypatch.setattr(activation_patching, "likeness_db", counting)
    for depth in (4, 40):
        comparisons.append(0)
        reference, port = stack(depth, "layers", "abcd"), stack(depth, "blocks", "wxyz")
        port.blocks[2].y = nn.ReLU()
        run = ns.diff(reference, port, torch.randn(4, WIDTH))
        assert [finding.name for finding in run.findings if finding.kind == "divergence"] == ["layers.2.c"]
        assert not run.details["unmatched"]
    assert 0 < comparisons[1] <= 12 * comparisons[0]


def test_the_index_of_samples_misses_none_that_is_alike():
    torch.manual_seed(0)
    sample = torch.randn(509, dtype=torch.float64)
    samples = {0: torch.randn(509, dtype=torch.float64), 1: sample[:100]}
    for position in range(len(sample)):  # just over 50 dB, with all the noise in one value
        samples[2 + position] = other = sample.clone()
        other[position] += sample.norm() * 10 ** (-50.01 / 20)
    index = SampleIndex(samples, 50.0)
    assert index.near(sample) == samples.keys() - {0, 1}
    assert index.near(sample[:7]) == set()
    assert SampleIndex({5: torch.zeros(3)}, 50.0).near(torch.zeros(3)) == {5}
