"""A small Run of each kind. One tensor's name in each is markup."""

import math

import numpy as np
import torch

import numstab_core as ns

NAME = "</script><img src=x onerror=alert(1)>"


def _model():
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    model.add_module(NAME, torch.nn.Linear(4, 4))
    return model


def record(path):
    model = _model()
    optimizer = torch.optim.Adam(model.parameters())
    with ns.record(model, path, optimizer, every=1) as recorder:
        for size in (1, 2, math.nan):
            (loss := model(torch.full((2, 4), float(size))).square().mean()).backward()
            optimizer.step()
            recorder.step(loss)
            optimizer.zero_grad()


def one_of_each(folder):
    """Saves them, and gives their paths by kind."""
    values, precision, history = (
        np.float32([[7e4, 1e-9], [1, 2]]),
        ns.PrecisionTracker(alerts=False),
        ns.TensorTracker(),
    )
    precision.track(NAME, values, values + 1)
    history.apply(history.track(values, NAME), np.multiply, 2)
    runs = (
        ns.scan({NAME: values, "ids": np.arange(2)}, ["fp16", "bf16", "mxfp4"]),
        ns.compare({NAME: values, "extra": values + 1}, {NAME: values + 1}),
        ns.trace(_model(), torch.full((2, 4), 6e4), backward=True),
        precision.to_run(),
        history.to_run(),
    )
    for run in runs:
        run.save(folder / f"{run.kind}.numstab")
    record(folder / "training.numstab")
    return {path.stem: path for path in sorted(folder.glob("*.numstab"))}


KINDS = ("scan", "compare", "trace", "tracker", "history", "training")
