import pytest
import torch
from safetensors.torch import save_file

import numstab_core as ns
from tests.training.loops import Net


@pytest.mark.parametrize("layout", ["one file", "a Trainer's folder"])
def test_a_checkpoints_estimate_is_near_what_the_next_step_loses(tmp_path, layout):
    model, x = Net().eval(), torch.randn(64, 8)
    optimizer = torch.optim.Adam(model.parameters(), 2e-4)

    def step():
        optimizer.zero_grad()
        (model(x) * 1e-4).square().mean().sqrt().backward()
        optimizer.step()

    for _ in range(3):
        step()
    if layout == "one file":
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    else:
        save_file(model.state_dict(), tmp_path / "model.safetensors")
        torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    run, before = ns.scan(tmp_path), model.second.weight.detach().clone()
    second = optimizer.state[model.second.weight]["exp_avg_sq"].clone()
    step()
    narrow = before.bfloat16()
    lost = ((narrow.float() + (model.second.weight - before)).bfloat16() == narrow).float().mean().item()
    rows = run.table[run.table["name"].str.endswith("second.weight")].set_index("format")
    assert rows["lost_updates"]["bf16"] == pytest.approx(lost, abs=0.03)
    assert rows["lost_moments"]["fp16"] == (second.half() == 0).float().mean() > 0.9
    assert {"lost_updates", "lost_moments", "eps_underflow"} <= {finding.kind for finding in run.findings}
