"""One of two ranks of a sharded run, as a program: `python -m tests.training.stacks FOLDER RANK NAME...`.

Each recording NAME.numstab gets a NAME.json, with the losses and norms of the same steps in plain torch.
"""

import copy
import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import numstab_core as ns

STEPS, RATE = 12, 0.05
DEEPSPEED = {
    "zero0": {"fp16": {"enabled": True, "initial_scale_power": 8}},
    "zero2": {"zero_optimization": {"stage": 2}, "fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}},
    "zero3": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 100}},
}


def start():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))
    return model, copy.deepcopy(model), torch.randn(STEPS, 2, 16, 8)


def loss_of(model, x, dtype=torch.float32):
    return (model(x.to(dtype)).float() - x).square().mean()


def plain_step(model, x, true, is_applied=True):
    model.zero_grad()
    (loss := loss_of(model, x.flatten(0, 1))).backward()
    true["loss"].append(loss.item())
    true["grad_norm"].append(float(nn.utils.get_total_norm([weight.grad for weight in model.parameters()])))
    if is_applied:
        torch.optim.SGD(model.parameters(), RATE).step()


def with_fsdp(path, rank, true):
    model, plain, data = start()
    for part in (model[0], model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    with ns.record(model, path, optimizer, every=3) as recorder:
        for x in data:
            loss_of(model, x[rank]).backward()
            optimizer.step()
            recorder.step()
            optimizer.zero_grad()
            plain_step(plain, x, true)


def with_deepspeed(path, rank, true):
    import deepspeed

    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for a processor with fp16 instructions
    deepspeed.comm.torch.build_shm_op = lambda: None  # which needs a compiler, and only makes gloo faster
    model, plain, data = start()
    config = {"train_micro_batch_size_per_gpu": 16, "zero_allow_untested_optimizer": True, "gradient_clipping": 100}
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config | DEEPSPEED[path.stem])
    with ns.record(engine, path, every=3) as recorder:
        for x in data:
            engine.backward(loss_of(engine, x[rank], torch.float16 if engine.fp16_enabled() else torch.float32))
            engine.step()
            recorder.step()
            plain_step(plain, x, true, engine.was_step_applied())


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{folder}/meeting", timedelta(seconds=120), 2, rank)
    runs = {name: with_deepspeed if name in DEEPSPEED else with_fsdp for name in sys.argv[3:]}
    for name, run in runs.items():
        run(folder / f"{name}.numstab", rank, true := {"loss": [], "grad_norm": []})
        if not rank:
            (folder / f"{name}.json").write_text(json.dumps(true))
    dist.barrier()
    dist.destroy_process_group()
