"""What a trace's candidate means for an ONNX graph."""

from dataclasses import replace

from numstab_core.analyses.trace.calibration import SchemeOptions
from numstab_core.base.errors import NumstabError
from numstab_core.engine.precision import Precision
from numstab_core.models.sources.subject import GraphSubject
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.vocabulary import Recipe


def on_graph(subject: GraphSubject, candidate: Precision | SchemeOptions) -> Precision:
    """A graph that computes in the format already is run as it is typed. Any other is cast."""
    if isinstance(candidate, SchemeOptions) or candidate.format not in MODEL_FORMATS:
        raise NumstabError(
            "An ONNX graph is traced in fp16 or bf16. For fewer bits, quantise it with onnxruntime, and give both "
            "files to `numstab diff`."
        )
    if candidate.recipe == Recipe.AUTOCAST:
        raise NumstabError("An ONNX graph has no autocast. `numstab plan` finds the nodes to keep in fp32.")
    is_typed = subject.runner.graph.own_format is candidate.narrow
    return replace(candidate, recipe=Recipe.LOAD if is_typed else Recipe.CAST)
