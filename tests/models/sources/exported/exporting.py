"""Small models, and their .pt2 files."""

import json
import warnings
import zipfile

import torch
from torch import nn

X = torch.randn(16, 12, 8, generator=torch.Generator().manual_seed(0))


def exported(model, folder, args=(X,), kwargs=None, name="model", decomposed=False, **options):
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(model.eval(), args, kwargs, **options)
        torch.export.save(program.run_decompositions() if decomposed else program, folder / f"{name}.pt2")
    return folder / f"{name}.pt2"


def rewritten(file, change):
    """A copy of the file, after `change` has been given its program's JSON."""
    copy = file.with_name("changed.pt2")
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(copy, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("models/model.json"):
                program = json.loads(content)
                change(program)
                content = json.dumps(program)
            target.writestr(name, content)
    return copy


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.variance_epsilon = 1e-6

    def forward(self, x):
        variance = x.pow(2).mean(-1, keepdim=True)
        return x * torch.rsqrt(variance + self.variance_epsilon)


class Overflowing(nn.Module):
    """Its activations reach about 1,000, so their squares overflow fp16."""

    def __init__(self, norm=Norm):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.head = nn.Linear(8, 32), norm(), nn.Linear(32, 8)
        self.embed.weight.data *= 500

    def forward(self, x):
        return self.head(self.norm(self.embed(x)))
