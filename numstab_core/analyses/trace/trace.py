"""The trace: run a model in low precision, measure every op, and name the one to blame."""

from collections.abc import Sequence
from typing import Any

from numstab_core.analyses.trace.calibration import SchemeOptions, candidate_of
from numstab_core.analyses.trace.candidates import trace_each
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent
from numstab_core.base.settings import with_changes
from numstab_core.models.inputs.prompt import DataPath, InputOptions
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.models.sources.open_model import open_model
from numstab_core.models.tasks.outputs.scoring import CustomMetric
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.numerics.formats import FP32, FP64, MODEL_FORMATS
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Thresholds

_REFERENCES = {"fp32": FP32, "float32": FP32, "fp64": FP64, "float64": FP64}


def trace(
    model: Any,
    inputs: Any = None,
    format: str = "fp16",
    recipe: str = "cast",
    backward: bool = False,
    *,
    activations: str | None = None,
    kv_cache: str | None = None,
    keep: str | Sequence[str] = (),
    data: DataPath | Sequence[DataPath] | None = None,
    target: str | None = None,
    image: DataPath | None = None,
    input_size: int | None = None,
    output_kind: str | None = None,
    metric: CustomMetric | None = None,
    device: str | None = None,
    scheduler: str | None = None,
    reference: str = "fp32",
    progress: Progress = silent,
    **thresholds: float,
) -> Run:
    """Run `model` in `format` and at full precision, and say where and why the two part.

    `model` is a module, with `inputs` a tensor, a tuple of arguments, a dict of keyword arguments or a list
    of such batches. Or it is "file.py:function", or a Hugging Face id or folder, for which `inputs` and
    `target` are text and `image` a file. `data` is a file or a folder of prompts, pictures, sound or arrays, in place
    of `inputs`. With neither, `input_size` sets the tokens, pixels on a side or seconds of the largest built-in input.
    The model, its gradients and torch's random state are left alone.

    It may also be an .onnx file, with `inputs` a dict of arrays or a list of those. Without any, they come from the
    tokenizer or preprocessor beside it, or are made up.

    A module that is in `format` already, such as one that `plan` has fixed, is run in the types that it has.

    A model computes in "fp16" or "bf16", or with its products in "tf32". Any other format that `scan` takes, or a
    scheme such as "W4A16", quantises its linear layers, convolutions and experts. `activations` and `kv_cache` are
    formats for their inputs, and for attention's keys and values. `keep` has patterns of layers that stay unquantised;
    with ! in front, of ones that do not.

    `device` is "cpu", "cuda" or "cuda:N". Without it the verdict is for either: where they differ, the worse decides.
    With the address of a Dask `scheduler`, its workers run the batches of a model that is not in memory.

    `output_kind` says that the output is "logits", "values", "embeddings" or "scores". `metric` takes the reference's
    and the candidate's output for a batch, and gives a number that counts in the verdict.

        run = trace(model, torch.randn(8, 16), "bf16", recipe="autocast")
        print(run.verdict, run.findings[:1])

    Raises NumstabError if the model cannot be loaded or copied, will not fit in memory, or fails on these inputs at
    full precision. What it raises in `format` is a finding.
    """
    candidate = candidate_of(format, recipe, activations, kv_cache, keep)
    limits = with_changes(Thresholds(), thresholds)
    if backward and (isinstance(candidate, SchemeOptions) or candidate.format not in MODEL_FORMATS):
        raise NumstabError("Gradients are traced in fp16 or bf16 alone, since rounding to fewer bits has no gradient.")
    reference_format = _REFERENCES.get(str(reference).lower().removeprefix("torch."))
    if reference_format is None:
        raise NumstabError(f"reference must be fp32 or fp64, not {reference!r}.")
    run_options = RunOptions(reference=reference_format, whole_copies=2 if backward else 0, scheduler=scheduler)
    run_options = run_options.for_device(device)
    input_options = InputOptions(inputs, target, image, with_loss=backward, data=data, input_size=input_size)
    loaded = open_model(ModelSource.of(model), input_options, OutputOptions(output_kind, metric), run_options, progress)
    (run,) = trace_each(loaded, [candidate], run_options, limits, progress).values()
    return run
