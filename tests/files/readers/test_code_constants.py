"""The numbers in a saved model's code are judged as its stored constants are."""

import zipfile

import pytest
import torch
from safetensors.torch import load_file

import numstab_core as ns

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")

X = torch.ones(2, 4)
WRITERS = {
    "exported.pt2": lambda model, path: torch.export.save(torch.export.export(model, (X,)), path),
    "scripted.pt": lambda model, path: torch.jit.save(torch.jit.script(model), path),
    "traced.pt": lambda model, path: torch.jit.save(torch.jit.trace(model, X), path),
    "fx.pt": lambda model, path: torch.save(torch.fx.symbolic_trace(model), path),
}


class Healthy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 4)
        self.norm = torch.nn.LayerNorm(4, eps=1e-12)
        self.eps = 1e-12
        self.factor = 3e7

    def forward(self, x):
        y = torch.nn.functional.layer_norm(self.norm(self.fc(x)), [4], eps=self.eps)
        return (y[:, 1:] * 0.125).masked_fill(x[:, 1:] > 0, float("-inf")).repeat(1, 70000) + 2


class Masked(Healthy):
    def forward(self, x):
        return self.fc(x).masked_fill(x > 0, -1e9)


class WholeFill(Healthy):
    def forward(self, x):
        return self.fc(x).masked_fill(x > 0, -100000)


class Epsilon(Healthy):
    def forward(self, x):
        return x / (self.fc(x).abs() + 1e-12)


class Attribute(Healthy):
    def forward(self, x):
        return self.fc(x) * self.factor


@pytest.mark.parametrize("file", WRITERS)
@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        (Healthy, []),
        (Masked, ["overflow"]),
        (WholeFill, ["overflow"]),
        (Epsilon, ["underflow"]),
        (Attribute, ["overflow"]),
    ],
)
def test_a_number_in_the_code_must_fit_the_format(tmp_path, file, model, kinds):
    WRITERS[file](model(), tmp_path / file)
    run = ns.scan(tmp_path / file)
    assert run.verdicts == {"fp16": "unsafe" if kinds else "safe", "bf16": "safe"}
    assert [finding.kind for finding in run.findings if finding.is_serious] == kinds


def test_a_branch_of_an_exported_graph_is_read(tmp_path):
    class Branching(Healthy):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y - 1e9, (self.fc(x),))

    WRITERS["exported.pt2"](Branching(), tmp_path / "m.pt2")
    assert ns.scan(tmp_path / "m.pt2", "fp16").verdict == "unsafe"


def test_numbers_in_code_are_no_weights_to_match_or_to_convert(tmp_path):
    model = Masked()
    WRITERS["exported.pt2"](model, tmp_path / "m.pt2")
    assert ns.compare(model, tmp_path / "m.pt2").verdict == "safe"
    ns.convert(tmp_path / "m.pt2", tmp_path / "m.safetensors", "fp16")
    assert load_file(tmp_path / "m.safetensors").keys() == model.state_dict().keys()


def test_code_that_cannot_be_parsed_is_unread(tmp_path):
    WRITERS["traced.pt"](Healthy(), tmp_path / "m.pt")
    with zipfile.ZipFile(tmp_path / "m.pt", "a") as archive:
        archive.writestr("m/code/other.py", "def (")
    assert ns.scan(tmp_path / "m.pt").findings[0].kind == "unread"
