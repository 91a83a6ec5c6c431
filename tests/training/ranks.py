"""One of two ranks, as a program: `python -m tests.training.ranks FOLDER RANK`. Only rank 1 overflows."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import numstab_core as ns
from tests.training.loops import Net


class Gathering(nn.Linear):
    """If one rank ran it again alone, it would wait for the other."""

    def forward(self, x):
        dist.all_reduce(torch.ones(1))
        return super().forward(x).exp()


if __name__ == "__main__":
    folder, rank, true = Path(sys.argv[1]), int(sys.argv[2]), {"loss": [], "norm": []}
    dist.init_process_group("gloo", f"file://{folder}/meeting", timedelta(seconds=120), 2, rank)
    (net := Net()).act.register_forward_hook(
        lambda _, args, h: (h * (1e4 if rank and len(true["loss"]) == 3 else 1)).exp()
    )
    model, optimizer = nn.parallel.DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 1e-2)
    torch.manual_seed(rank)
    with ns.record(model, folder / "train.numstab", optimizer, every=2) as recorder:
        for _ in range(5):
            (loss := model(torch.randn(4, 8)).square().mean()).backward()
            true["norm"].append(float(nn.utils.clip_grad_norm_(net.parameters(), 1e-3)))
            optimizer.step()
            recorder.step(loss)
            optimizer.zero_grad()
            true["loss"].append(loss.item())
    (folder / f"{rank}.json").write_text(json.dumps(true))
    with ns.record(gathering := Gathering(8, 1), folder / "gathering.numstab") as recorder:
        (loss := gathering(gathering.weight.detach().sign() * 1e4 * rank).sum()).backward()
        recorder.step(loss)
    dist.barrier()
    dist.destroy_process_group()
