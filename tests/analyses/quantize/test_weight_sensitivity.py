import pytest
import torch
from torch import nn

from numstab_core.analyses.quantize.checkpoints import weight_sensitivity
from numstab_core.base.progress import silent
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.models.sources.loaded_model import from_module


class Classifier(nn.Module):
    """Equal weight errors do very unequal harm here."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.idle = (nn.Linear(64, 50, bias=False) for _ in range(3))

    def forward(self, x):
        return {"logits": 3 * self.loud(x) + 0.3 * self.quiet(x)}


def test_estimates_and_measurements_agree_with_rounding_a_layer_by_hand():
    torch.manual_seed(0)
    model, x = Classifier(), torch.randn(200, 64)
    renamed = {f"old.{name[0]}": tensor.clone() for name, tensor in model.state_dict().items()}
    subject, (checkpoint,) = from_module(model, x), open_source(renamed, ReadOptions()).checkpoints
    found = weight_sensitivity.estimate_harms(subject, checkpoint, ["bf16"], silent)
    assert set(found.harms) == {"old.l", "old.q"}
    for name, layer in (("old.l", model.loud), ("old.q", model.quiet)):
        measured = weight_sensitivity.measure_mix(
            subject, checkpoint, dict.fromkeys(renamed, "keep") | {name: "bf16"}, silent
        )
        with torch.no_grad():
            p = model(x)["logits"].double().log_softmax(-1)
            layer.weight.copy_(layer.weight.bfloat16())
            kl = float((p.exp() * (p - model(x)["logits"].double().log_softmax(-1))).sum(-1).mean())
            layer.weight.copy_(renamed[name])
        assert measured.kl == pytest.approx(kl, rel=1e-3)
        assert found.harms[name]["bf16"] == pytest.approx(kl, rel=0.2)
