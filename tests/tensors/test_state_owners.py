import pytest
import torch
from torch import nn

import numstab_core as ns
from numstab_core.charts.tensors.heatmap import heatmap_grid
from numstab_core.results.showing.shown_measures import MEASURES


def trained(groups):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("up", "mid", "down")})
    optimizer = torch.optim.Adam(groups(model))
    sum((index + 1) * p.sum() for index, p in enumerate(model.parameters())).backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize(
    "groups",
    [
        lambda model: model.parameters(),
        lambda model: list(model.named_parameters())[::-1],
        lambda model: [{"params": [p for p in model.parameters() if p.dim() == axes]} for axes in (2, 1)],
    ],
)
def test_state_goes_under_the_parameter_that_torch_keeps_it_for(groups):
    model, optimizer = trained(groups)
    table = ns.scan({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "fp16").table
    moments = table[table["name"].str.endswith("exp_avg")]
    expected = {f"model.{name}": optimizer.state[p]["exp_avg"].max().item() for name, p in model.named_parameters()}
    assert dict(moments[["parameter", "max"]].to_numpy()) == expected

    layers = ["model.down", "model.mid", "model.up"]
    assert heatmap_grid(table, MEASURES["excess_bits"]).y_labels == layers


def test_no_owner_is_guessed_where_the_order_is_lost():
    model, optimizer = trained(lambda model: model.parameters())
    table = ns.scan({"model": dict(sorted(model.state_dict().items())), "optimizer": optimizer.state_dict()}).table
    assert set(table["parameter"]) == {""}
    assert heatmap_grid(table, MEASURES["excess_bits"]).y_labels[3:] == ["optimizer state"]
