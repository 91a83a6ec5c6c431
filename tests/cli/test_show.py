import io

import pytest
import torch
from rich.console import Console
from torch import nn

import numstab_core as ns
from numstab_core.cli import printing
from tests.cli.driving import numstab
from tests.runs import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_show_print_and_a_failing_assert_give_the_same_few_lines(kind, saved_runs):
    run, result = ns.load(saved_runs[kind]), numstab("show", saved_runs[kind])
    assert result.stdout == f"{run}\n" == f"{AssertionError(run)}\n" == f"{run!r}\n"
    assert run.verdict in result.stdout.splitlines()[0]
    assert len(result.stdout.splitlines()) <= 12
    assert result.exit_code == (run.verdict == "unsafe")
    assert run.evidence in numstab("show", saved_runs[kind], "--verbose").stdout


def test_show_takes_a_plan_and_names_a_file_that_is_neither(tmp_path):
    plan = ns.plan(nn.Tanh(), [torch.rand(99), torch.rand(99)])
    plan.save(tmp_path / "plan.json")
    assert numstab("show", tmp_path / "plan.json").stdout == f"{plan}\n"
    (tmp_path / "notes.txt").write_text("hello")
    result = numstab("show", tmp_path / "notes.txt")
    assert (result.exit_code, "notes.txt" in result.stderr) == (2, True)


def test_a_healthy_model_gets_no_blame():
    torch.manual_seed(0)
    run = ns.trace(nn.Sequential(nn.Linear(32, 32), nn.Tanh()), torch.randn(32, 32))
    assert (run.verdict, "linear" in str(run), "linear" in run.text(verbose=True)) == ("safe", False, True)


def test_a_narrow_terminal_breaks_no_name(monkeypatch):
    name = "encoder.block.6.layer-norm.1.DenseReluDense.wo.weight"
    screen = io.StringIO()
    monkeypatch.setattr(
        printing, "_Console", lambda: Console(file=screen, force_terminal=True, width=60, color_system=None)
    )
    printing.print_result(ns.scan({name: torch.tensor([7e4])}).text(verbose=True))
    lines = screen.getvalue().splitlines()
    assert (max(map(len, lines)), screen.getvalue().count(name)) == (60, screen.getvalue().count("encoder"))
