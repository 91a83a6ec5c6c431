"""No message shows a non-number, or a module's name that reads as one."""

import re

import numpy as np
import torch
from torch import nn

import numstab_core as ns
from numstab_core.charts.report import report_html
from numstab_core.results.sites import Site

NON_NUMBERS = re.compile(r"\b(inf|nan)\b|\b0 B")


def test_an_exact_result_is_printed_in_words():
    tensors, ones = {"fc.weight": np.ones((4, 4), np.float32)}, torch.ones(4, 4)
    results = [ns.scan(tensors, formats=["fp16"]), ns.compare(tensors, tensors), ns.trace(nn.ReLU(), ones)]
    results.append(ns.plan(nn.ReLU(), [0 * ones, 0 * ones]))
    printed = "\n".join(result.text(verbose=True) for result in results)
    assert (NON_NUMBERS.findall(printed), printed.count("exact") >= 4) == ([], True)


def test_a_report_s_table_says_exact_and_not_judged():
    run = ns.scan({"fc.weight": np.ones((4, 4), np.float32), "fc.bias": np.ones(4, np.float32)}, formats=["fp8_e4m3"])
    cells = re.findall("<td>(.*?)</td>", report_html(run).rpartition("<table")[2])
    assert (cells.count("exact"), cells.count("not judged"), set(run.table["verdict"])) == (2, 1, {"safe"})


def test_a_numbered_module_is_called_a_module():
    names = [str(Site(name, "linear")) for name in ("1", "layers.1", "")]
    assert names == ["linear in module 1", "linear in layers.1", "linear in the model itself"]
