"""The offline example: a short, real training run that goes wrong.

A small transformer learns to predict a text in fp16 with a loss scaler. Its learning rate is warmed up and never
stops rising, so the activations grow until the forward pass overflows.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.isolation import isolated
from numstab_core.base.progress import Progress
from numstab_core.examples.catalogue import EXAMPLES, TRAINING
from numstab_core.results.run import Run
from numstab_core.saved_results import load
from numstab_core.training.recording.recorder import record

_TEXT = b"Weights that fit a format can still overflow it when they run, and small updates can be rounded away. " * 4
_WIDTH, _CONTEXT, _BATCH, _STEPS = 32, 16, 8, 400
_STEPS_AFTER_FAILURE = 8


class TrainedBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn_norm, self.attn = nn.LayerNorm(_WIDTH), nn.MultiheadAttention(_WIDTH, 2, batch_first=True)
        self.mlp_norm, self.up = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 4 * _WIDTH)
        self.act, self.down = nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        normed, future = self.attn_norm(hidden), torch.ones(_CONTEXT, _CONTEXT, dtype=torch.bool).triu(1)
        hidden = hidden + self.attn(normed, normed, normed, attn_mask=future, need_weights=False)[0]
        result: Tensor = hidden + self.down(self.act(self.up(self.mlp_norm(hidden))))
        return result


def example_run(progress: Progress) -> Run:
    with isolated(torch.device("cpu")), torch.enable_grad(), tempfile.TemporaryDirectory(prefix="numstab-") as folder:
        model = nn.Sequential()
        layers = (
            nn.Embedding(128, _WIDTH),
            nn.Sequential(TrainedBlock(), TrainedBlock()),
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 128),
        )
        for name, layer in zip(("embed", "layers", "norm", "head"), layers, strict=True):
            model.add_module(name, layer)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.04)
        scaler = torch.amp.GradScaler("cpu", growth_interval=25)
        windows, failed = torch.tensor(list(_TEXT)).unfold(0, _CONTEXT + 1, 1), 0
        with record(model, path := Path(folder, "train.numstab"), optimizer, every=4) as recorder:
            for step in range(_STEPS):
                progress(step / _STEPS, "Training the example")
                batch = windows[torch.randint(len(windows), (_BATCH,))]
                # Inside another autocast block, even one that is off, the cache would keep the first step's weights.
                with torch.autocast("cpu", torch.float16, cache_enabled=False):
                    logits = model(batch[:, :-1])
                loss = nn.functional.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                recorder.step(loss)
                optimizer.zero_grad()
                schedule.step()
                if (failed := failed + (not loss.isfinite())) > _STEPS_AFTER_FAILURE:
                    break
        return replace(load(path), source=EXAMPLES[TRAINING].title)
