"""A named scheme is safe only if it holds with the rest of the model in 16 bits. Plain torch gives the truth."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import numstab_core as ns
from numstab_core.base.progress import silent
from numstab_core.service.requests import MeasureSensitivity, OpenRequest, ScanMoreFormats, SourceSpec
from numstab_core.service.viewing import view_of
from numstab_core.service.working import handlers
from tests.analyses.quantize.library import token_batches
from tests.gguf_files import tiny_models
from tests.service.asking import ACCESS


class Stretched(nn.Module):
    """Its values pass through `gain` times their size, about an `offset`."""

    def __init__(self, gain=1.0, offset=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(128, 128), nn.Linear(128, 128)
        self.gain, self.offset = gain, offset

    def forward(self, x):
        stretched = self.first(x) * self.gain + self.offset
        return self.second((stretched - self.offset) / self.gain)


X = torch.randn(64, 128, generator=torch.Generator().manual_seed(1))
TOKENS = token_batches(8)


def sqnr_in(dtype, model):
    expected = model(X)
    error = deepcopy(model).to(dtype)(X.to(dtype)).float() - expected
    return 10 * (expected.square().sum() / error.square().sum()).log10().item()


@pytest.mark.parametrize("batches", [1, 8])
def test_a_model_that_overflows_in_fp16_is_not_cleared_and_is_told_to_use_bf16(batches):
    model = Stretched(gain=1e5)
    assert not sqnr_in(torch.float16, model) > 0
    assert sqnr_in(torch.bfloat16, model) > 40
    run = ns.trace(model, list(X.chunk(batches)), "W8A16")
    served, overflow, *_ = run.findings
    assert (run.verdict, served.kind, overflow.kind, overflow.op) == ("unsafe", "as_served", "overflow", "mul")
    assert "In bf16 it is safe" in served.advice
    assert {check.name: check.status for check in run.checks}["Every value stays in range"] == "failed"


def test_a_scheme_that_is_risky_in_fp32_is_run_in_16_bits_too():
    assert ns.trace(Stretched(), X, "W4A16").verdict == "risky"
    assert ns.trace(Stretched(gain=1e5), X, "W4A16").verdict == "unsafe"


@pytest.fixture
def overflowing_folder(tmp_path):
    """A language model in fp32, whose output in fp16 is NaN."""
    model = tiny_models.overflowing(tmp_path / "model")
    assert not model.half()(**TOKENS[0]).logits.isfinite().all()
    return tmp_path / "model"


def test_quantize_holds_a_folder_in_fp32_to_the_same_rule(overflowing_folder, tmp_path):
    result = ns.quantize(overflowing_folder, tmp_path / "out", "W8A16", inputs=TOKENS)
    run = ns.trace(overflowing_folder, TOKENS, "W8A16")
    assert result.verdict == run.verdict == "unsafe"
    assert {finding.kind for finding in run.findings} == {"as_served", "overflow"}
    assert "A server computes all that is not quantised in fp16" in str(result)


def test_a_scan_whose_model_overflows_does_not_pass_the_check_of_its_output(overflowing_folder):
    answer = handlers.answer(OpenRequest(SourceSpec(str(overflowing_folder))), ACCESS, silent)
    answer = handlers.follow_up(answer, MeasureSensitivity(("fp16",), ("fp16",)), ACCESS, silent)
    checks = view_of(answer, "model", ["fp16"]).run.checks
    assert [check.status for check in checks[3:]] == ["failed", "open", "open"]


def stored_as(folder, dtype):
    AutoModelForCausalLM.from_pretrained(folder).to(dtype).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("formats", [("fp16", "int8:channel", "Q8_0"), ("int8:channel", "Q8_0")])
def test_a_scan_clears_no_quantised_format_of_a_model_that_overflows_as_served(overflowing_folder, formats, dtype):
    answer = handlers.answer(OpenRequest(SourceSpec(str(stored_as(overflowing_folder, dtype)))), ACCESS, silent)
    for step in (ScanMoreFormats(("Q8_0",)), MeasureSensitivity(formats, formats)):
        answer = handlers.follow_up(answer, step, ACCESS, silent)
    run = view_of(answer, "model", formats).run
    (served,) = (finding for finding in run.findings if finding.kind == "as_served")
    assert (served.format, run.verdicts["int8:channel"]) == ("int8:channel", "unsafe")
    assert "--format bf16" in served.advice
    assert view_of(answer, "model", ["int8:channel"]).run.checks[3].status == "failed"


@pytest.mark.parametrize(("dtype", "is_finite"), [(torch.float16, False), (torch.bfloat16, True)])
def test_diff_runs_a_quantised_checkpoint_as_it_loads(overflowing_folder, tmp_path, dtype, is_finite):
    ns.convert(stored_as(overflowing_folder, dtype), tmp_path / "out", "int8:channel")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out")(**TOKENS[0]).logits.isfinite().all() == is_finite
    run = ns.diff(overflowing_folder, tmp_path / "out", TOKENS)
    assert (run.verdict != "unsafe", run.checks[3].status == "passed") == (is_finite, is_finite)
    assert ns.diff(overflowing_folder, tmp_path / "out", TOKENS, format="fp32").verdict == "safe"


def test_it_is_unsafe_if_neither_type_holds():
    model = Stretched(offset=1e4)
    assert max(sqnr_in(dtype, model) for dtype in (torch.float16, torch.bfloat16)) < 10
    assert ns.trace(model, X, "W8A16").verdict == "unsafe"


def test_a_model_that_is_stored_in_bf16_is_served_in_that():
    run = ns.trace(Stretched(gain=1e5).bfloat16(), X, "W8A16")
    assert run.verdict == "safe"
    assert "no worse cast to bf16" in str(run)


def test_for_any_other_module_a_format_of_weights_alone_says_nothing_of_16_bits():
    assert ns.trace(Stretched(gain=1e5), X, "int8:group128").verdict == "safe"


def test_a_transformers_model_is_served_in_any_format_that_is_not_for_llama_cpp(overflowing_folder):
    for model in (overflowing_folder, AutoModelForCausalLM.from_pretrained(overflowing_folder)):
        run = ns.trace(model, TOKENS, "int8:channel")
        assert (run.verdict, run.findings[0].kind) == ("unsafe", "as_served")
    assert "as_served" not in {finding.kind for finding in ns.trace(overflowing_folder, TOKENS, "Q8_0").findings}


def test_fp4_is_served_in_bf16_which_is_all_that_it_loads_in():
    model = Stretched(offset=150)
    assert sqnr_in(torch.bfloat16, model) < 10 < 20 < sqnr_in(torch.float16, model)
    run = ns.trace(model, X, "NVFP4A16")
    assert (run.verdict, run.findings[0].kind) == ("unsafe", "as_served")
    assert "load only in bf16" in run.findings[0].advice
    assert ns.trace(model, X, "W4A16").verdict == "risky"


def test_the_figures_are_those_as_served_where_that_has_far_more_error():
    model = Stretched(offset=50)
    run = ns.trace(model, X, "W8A16")
    assert run.verdict == "safe"
    assert run.details["output"]["sqnr_db"] == pytest.approx(sqnr_in(torch.float16, model), abs=1)


def test_a_scheme_that_is_risky_anyway_still_fails_the_check_of_range():
    run = ns.trace(Stretched(gain=2e4), X, "W4A16")
    assert (run.verdict, run.checks[3].status) == ("risky", "failed")
