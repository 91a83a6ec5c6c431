"""The training examples: short, real runs in which a small transformer learns to predict a text, and goes wrong."""

import tempfile
from collections import OrderedDict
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
_VOCABULARY = 128  # ASCII
_WIDTH = 32
_CONTEXT = 16
_BATCH_SIZE = 8
_MOST_STEPS = 400
_STEPS_AFTER_FAILURE = 8
_STALLED_STEPS = 80


class TrainedBlock(nn.Module):
    """A transformer block with causal attention, and a norm before each half."""

    def __init__(self) -> None:
        super().__init__()
        self.attn_norm = nn.LayerNorm(_WIDTH)
        self.attn = nn.MultiheadAttention(_WIDTH, num_heads=2, batch_first=True)
        self.mlp_norm = nn.LayerNorm(_WIDTH)
        self.up = nn.Linear(_WIDTH, 4 * _WIDTH)
        self.act = nn.GELU()
        self.down = nn.Linear(4 * _WIDTH, _WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.attn_norm(hidden)
        future = torch.ones(_CONTEXT, _CONTEXT, dtype=torch.bool).triu(1)
        hidden = hidden + self.attn(normed, normed, normed, attn_mask=future, need_weights=False)[0]
        result: Tensor = hidden + self.down(self.act(self.up(self.mlp_norm(hidden))))
        return result


def example_run(address: str, progress: Progress) -> Run:
    """Train one of the examples, and return the analysis of its recording."""
    train = _train_until_it_overflows if address == TRAINING else _train_in_pure_bf16
    with isolated(torch.device("cpu")), torch.enable_grad(), tempfile.TemporaryDirectory(prefix="numstab-") as folder:
        path = Path(folder, "train.numstab")
        train(_new_model(), path, progress)
        return replace(load(path), source=EXAMPLES[address].title)


def _new_model() -> nn.Module:
    modules: OrderedDict[str, nn.Module] = OrderedDict(
        embed=nn.Embedding(_VOCABULARY, _WIDTH),
        layers=nn.Sequential(TrainedBlock(), TrainedBlock()),
        norm=nn.LayerNorm(_WIDTH),
        head=nn.Linear(_WIDTH, _VOCABULARY),
    )
    return nn.Sequential(modules)


def _loss_on_a_batch(model: nn.Module) -> Tensor:
    windows = torch.tensor(list(_TEXT)).unfold(dimension=0, size=_CONTEXT + 1, step=1)
    batch = windows[torch.randint(len(windows), (_BATCH_SIZE,))]
    return nn.functional.cross_entropy(model(batch[:, :-1]).float().flatten(0, 1), batch[:, 1:].flatten())


def _train_in_pure_bf16(model: nn.Module, recording: Path, progress: Progress) -> None:
    """At a learning rate for fine-tuning, most updates are under half the distance between two of bf16's values."""
    optimizer = torch.optim.AdamW(model.bfloat16().parameters(), lr=2e-5, weight_decay=0)
    with record(model, recording, optimizer, every=4) as recorder:
        for step in range(_STALLED_STEPS):
            progress(step / _STALLED_STEPS, "Training the example")
            loss = _loss_on_a_batch(model)
            loss.backward()
            optimizer.step()
            recorder.step(loss)
            optimizer.zero_grad()


def _train_until_it_overflows(model: nn.Module, recording: Path, progress: Progress) -> None:
    """In fp16 with a loss scaler. The learning rate is warmed up and never stops rising, so the activations grow."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=1.04)
    scaler = torch.amp.GradScaler("cpu", growth_interval=25)
    failed_steps = 0
    with record(model, recording, optimizer, every=4) as recorder:
        for step in range(_MOST_STEPS):
            progress(step / _MOST_STEPS, "Training the example")
            # Inside another autocast block, even one that is off, the cache would keep the first step's weights.
            with torch.autocast("cpu", torch.float16, cache_enabled=False):
                loss = _loss_on_a_batch(model)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            recorder.step(loss)
            optimizer.zero_grad()
            schedule.step()
            if not loss.isfinite():
                failed_steps += 1
            if failed_steps > _STEPS_AFTER_FAILURE:
                break
