"""Puts a case before numstab, by its way in and its command, and holds the answer to the oracle's."""

import copy
import runpy
import warnings
from dataclasses import asdict
from typing import NamedTuple

import torch

import numstab_core as ns
from tests.audit import modules, oracle, pretrained

SCRIPT = """
from tests.audit import cases, modules

def build():
    case = cases.Case(**{case!r})
    return modules.model_of(case), [batch[:{arguments}] for batch in modules.batches_of(case)]
"""


class Result(NamedTuple):
    is_ruined: bool  # by the oracle: the plain cast, or the fix that a plan passed
    is_cleared: bool  # by numstab
    words: str

    @property
    def is_false_safe(self):
        return self.is_ruined and self.is_cleared


def audited(case, folder):
    is_pretrained = case.way_in == "folder"
    if is_pretrained:
        model, batches = pretrained.model_and_batches(case)
    else:
        model, batches = modules.model_of(case), modules.batches_of(case)
    expected = oracle.outputs_of(model, batches)
    is_ruined = oracle.is_ruined(expected, oracle.outputs_in(case.format, model, batches), is_pretrained)
    subject, inputs = way_in(case, model, batches, folder)

    if case.command == "trace":
        run = ns.trace(subject, inputs, case.format)
    elif case.command == "diff":
        run = ns.diff(subject, inputs=inputs, format=case.format)
    else:
        plan = ns.plan(subject, inputs, case.format)
        fix = plan.fixes[0]
        if case.way_in in ("onnx", "exported"):  # its fix names the graph's parts, so only the plain cast can be run
            is_ruined = is_ruined and (fix.kind, fix.format) == ("cast", case.format)
        else:
            (folder / "fix.py").write_text(plan.code)
            mended = runpy.run_path(str(folder / "fix.py"))["apply"](copy.deepcopy(model))
            is_ruined = plan.met and oracle.is_ruined(expected, oracle.outputs_of(mended, batches), is_pretrained)
        return Result(is_ruined, plan.met, fix.summary)
    return Result(is_ruined, run.verdict == "safe", " ".join(finding.message for finding in run.findings[:2]))


def way_in(case, model, batches, folder):
    """What a user would give numstab: the model in the case's form, and its inputs."""
    if case.way_in == "folder":
        model.save_pretrained(folder / "model")
        return folder / "model", batches
    if case.way_in == "exported":
        with warnings.catch_warnings(action="ignore"):
            return torch.export.export(model, batches[0]).module(), batches
    if case.way_in == "onnx":
        names = ["x", "extra"][: len(batches[0])]
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model, batches[0], folder / "model.onnx", input_names=names, dynamo=False, do_constant_folding=False
            )
        return folder / "model.onnx", [
            dict(zip(names, map(torch.Tensor.numpy, batch), strict=True)) for batch in batches
        ]

    # Half of the faulty branches get no input, so that only the oracle runs them.
    arguments = 1 if case.seed % 2 and not case.is_twin else 2
    given = [batch[:arguments] for batch in batches]
    if case.way_in == "script":
        (folder / "model.py").write_text(SCRIPT.format(case=asdict(case), arguments=arguments))
        return f"{folder / 'model.py'}:build", None
    if case.way_in == "cast" and case.command != "plan":  # a plan is for the model before its cast
        dtype = oracle.DTYPES[case.format]
        return copy.deepcopy(model).to(dtype), [oracle.cast_batch(batch, dtype) for batch in given]
    return model, given
