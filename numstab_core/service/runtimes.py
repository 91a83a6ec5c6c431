"""Where a converted model can run, and which formats each such place takes. Trade-offs begins with this choice."""

from collections.abc import Sequence
from dataclasses import dataclass

from numstab_core.analyses.defaults import USUAL_FORMATS, USUAL_GGUF_FORMATS, USUAL_ONNX_FORMATS
from numstab_core.analyses.quantize.quantize_options import OFFERED_WEIGHT_FORMATS, FileKind
from numstab_core.backends.llama_cpp.library import LLAMA_CPP
from numstab_core.examples.catalogue import EXAMPLES
from numstab_core.exporters.onnx import writable_formats as onnx_formats
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.numerics.scaled.targets import GGML_FORMATS
from numstab_core.service.viewing import View, can_be_quantised
from numstab_core.tensors.converting.format_patterns import KEEP


@dataclass(frozen=True)
class Runtime:
    """One place to run a model, with what numstab writes for it."""

    name: str
    description: str
    formats: tuple[str, ...]  # that can be written for it, and mixed
    usual_formats: tuple[str, ...]
    file_kind: FileKind | None = None  # if it takes what `quantize` writes, and not tensors from `convert`
    takes_one_file: bool = False  # of tensors from `convert`


OWN_LOADER = Runtime(
    "my own loader",
    "One safetensors file, down to fp8. Your code multiplies each fp8 tensor by the scale beside it.",
    (
        *MODEL_FORMATS,
        "fp8_e4m3:channel",
        "fp8_e4m3:tensor",
        "fp8_e4m3:block128",
        "fp8_e5m2:tensor",
        "fp8_e4m3",
        "fp8_e5m2",
    ),
    (*MODEL_FORMATS, "fp8_e4m3:channel"),
    takes_one_file=True,
)
RUNTIMES = (
    Runtime(
        "transformers",
        "A folder in 8 and 4 bits, which from_pretrained loads with compressed-tensors.",
        (*OFFERED_WEIGHT_FORMATS, "int4:channel", "fp8_e4m3:tensor", "fp8_e4m3:block128x128"),
        USUAL_FORMATS,
        FileKind.FOLDER,
    ),
    Runtime(
        "vLLM",
        "A folder in the 8-bit and 4-bit formats that vLLM has kernels for. It is measured in transformers.",
        OFFERED_WEIGHT_FORMATS,
        USUAL_FORMATS,
        FileKind.FOLDER,
    ),
    Runtime(
        LLAMA_CPP,
        "One GGUF file, which Ollama and LM Studio run too. Each tensor gets the type that suits it.",
        (*GGML_FORMATS, KEEP),
        USUAL_GGUF_FORMATS,
        FileKind.GGUF,
    ),
    Runtime(
        onnx_formats.RUNTIME,
        "One ONNX file in 8 and 4 bits, which is measured and timed on onnxruntime's integer kernels.",
        (*onnx_formats.OFFERED_FORMATS, KEEP),
        USUAL_ONNX_FORMATS,
        FileKind.ONNX,
    ),
    Runtime(
        "plain PyTorch",
        "The same tensors in 16 bits, as safetensors that any loader reads.",
        MODEL_FORMATS,
        MODEL_FORMATS[:1],
    ),
    OWN_LOADER,
)


def runtimes_for(view: View) -> list[Runtime]:
    """The runtimes that something can be written for. Saved results offer only those whose formats they hold."""
    if not view.has_tensors:
        return [runtime for runtime in RUNTIMES if not runtime.file_kind and formats_for(runtime, view)]
    return [runtime for runtime in RUNTIMES if _can_be_written_for(runtime, view)]


def usual_runtime(runtimes: Sequence[Runtime], view: View) -> Runtime:
    """The one that shows until the user chooses. llama.cpp takes only some language models, so it is never that."""
    model = view.answer.model
    is_example = model is not None and model.location in EXAMPLES
    if is_example and OWN_LOADER in runtimes:  # the only one that takes an example below 16 bits
        return OWN_LOADER
    return next(runtime for runtime in runtimes if runtime.name != LLAMA_CPP)


def _can_be_written_for(runtime: Runtime, view: View) -> bool:
    """As far as is known yet. A model that no folder can be made of, such as GPT-2, may still be a GGUF."""
    if runtime.file_kind is None:
        return True
    if not can_be_quantised(view) or view.answer.is_graph != (runtime.file_kind is FileKind.ONNX):
        return False
    return runtime.file_kind is not FileKind.FOLDER or not view.answer.quantise_error


def formats_for(runtime: Runtime, view: View) -> list[str]:
    """The runtime's formats that this checkpoint can be tried in."""
    return [name for name in runtime.formats if view.has_tensors or name in view.full_run.verdicts]
