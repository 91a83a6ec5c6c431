"""One answer of each kind, made without a server."""

from dataclasses import replace
from pathlib import Path

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.analyses.gradcheck.gradient_settings import GradientSettings
from numstab_core.base.progress import silent
from numstab_core.service import requests as asked
from numstab_core.service.access import Access
from numstab_core.service.working import handlers

ACCESS = Access(Path("uploads"), loopback=True)
EXAMPLE, SQUARE = asked.Given("example:transformer"), asked.Given("gallery:square")
REQUESTS = [
    asked.Open(EXAMPLE, asked.Inputs("my prompt")),
    asked.Compare(EXAMPLE, asked.Given("example:faulty-export")),
    asked.Trace(SQUARE, backward=True),
    asked.FindFix(SQUARE),
    asked.CheckStability(asked.Given("example:unstable"), asked.Inputs(), StabilitySettings()),
    asked.CheckGradient("x**2", {"x": asked.Random("3")}, {"x": asked.Typed("upstream * x")}, None, GradientSettings()),
]


def answer_to(request, number=0):
    answer = handlers.answer(request, ACCESS, silent)
    if request == REQUESTS[0]:
        for step in (asked.Weigh(("fp16", "int8:channel"), ("fp16",)), asked.MeasureMix({"lm_head.weight": "bf16"})):
            answer = handlers.follow_up(answer, step, ACCESS, silent)
    return replace(answer, token=f"{number:024x}")
