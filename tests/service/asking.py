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
EXAMPLE, SQUARE = asked.SourceSpec("example:transformer"), asked.SourceSpec("gallery:square")
REQUESTS = [
    asked.OpenRequest(EXAMPLE, asked.InputSpec("my prompt")),
    asked.CompareRequest(EXAMPLE, asked.SourceSpec("example:faulty-export")),
    asked.TraceRequest(SQUARE, backward=True),
    asked.PlanRequest(SQUARE),
    asked.StabilityRequest(asked.SourceSpec("example:unstable"), asked.InputSpec(), StabilitySettings()),
    asked.GradcheckRequest(
        "x**2", {"x": asked.RandomTensor("3")}, {"x": asked.TypedTensor("upstream * x")}, None, GradientSettings()
    ),
]


def answer_to(request, number=0):
    answer = handlers.answer(request, ACCESS, silent)
    if request == REQUESTS[0]:
        for step in (
            asked.MeasureSensitivity(("fp16", "int8:channel"), ("fp16",)),
            asked.MeasureMix({"lm_head.weight": "bf16"}),
        ):
            answer = handlers.follow_up(answer, step, ACCESS, silent)
    return replace(answer, token=f"{number:024x}")
