"""A small model and its training loop."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import numstab_core as ns


class Net(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.act, self.drop = nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Dropout(0.1)
        self.second, self.norm, self.head = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 1)
        self.checkpointed = checkpointed

    def middle(self, x):
        return self.norm(self.second(self.drop(x)))

    def forward(self, x):
        x = self.act(self.first(x))
        return self.head(checkpoint(self.middle, x, use_reentrant=False) if self.checkpointed else self.middle(x))


def train(path=None, steps=6, model=None, scaler=None, parts=1, before=None, lr=1e-2, **options):
    """Returns the model and its losses. `before(step, model)` runs ahead of each step."""
    model = model or Net()
    optimizer, losses = torch.optim.Adam(model.parameters(), lr), []
    with ns.record(model, path, optimizer, **options) if path else nullcontext() as recorder:
        for step in range(steps):
            if before:
                with torch.no_grad():
                    before(step, model)
            for _ in range(parts):
                x = torch.randn(4, 8).to(model.head.weight.dtype)
                with torch.autocast("cpu", torch.float16, enabled=scaler is not None):
                    loss = (model(x).float() - x[:, :1]).square().mean() / parts
                (scaler.scale(loss) if scaler else loss).backward()
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            if recorder:
                recorder.step(loss)
            optimizer.zero_grad()
            losses.append(loss.item())
    return model, losses


def rows_of(run, name, step=None):
    table = run.table[run.table["name"] == name]
    return table if step is None else table[table["step"] == step]


def kinds(run):
    return {finding.kind: finding for finding in reversed(run.findings)}
