"""The inputs of a pipeline: every call that its own sampling loop makes to its models, at full precision.

A candidate repeats each call on these inputs, so no step is held to account for the drift of those before it.
"""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from numstab_core.backends.torch.diffusion.autoencoder import is_autoencoder, normalised
from numstab_core.backends.torch.diffusion.diffusers_model import DiffusersModel
from numstab_core.backends.torch.diffusion.pipeline import ComponentCall, PipelineModule, Sampling
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Raised
from numstab_core.models.inputs.data_files import Medium, read_data
from numstab_core.models.inputs.diffusion.sizes import fitting_side, is_denoiser, largest_side
from numstab_core.models.inputs.prompt import Example, InputOptions, PreparedInputs
from numstab_core.models.inputs.vision.drawings import colourful_drawings
from numstab_core.models.inputs.vision.picture_files import read_picture

_PROMPTS = (
    "A photograph of an astronaut riding a horse through a meadow at sunset",
    "Pop art poster of a red parrot on a pure yellow background, bold saturated colours, sharp edges",
)
_CLASSES = (207, 88)  # ImageNet's golden retriever and macaw
_MOST_STEPS = 50  # the first pipelines take a thousand by default
_FEWER_STEPS = 10  # for the larger picture
_SMALL_SIDE = 256
_MOST_PROMPTS = 100  # each keeps some fifty sets of latents in memory
# The first would need other packages, and the second would choose another size.
_TURNED_OFF = ("clean_caption", "use_resolution_binning")


def pipeline_inputs(model: DiffusersModel, options: InputOptions, progress: Progress) -> PreparedInputs:
    """Have the pipeline draw a picture for each prompt, and make a batch of each call to one of its models."""
    pipeline = model.module
    assert isinstance(pipeline, PipelineModule)
    prompts, note = _prompts(pipeline, options, model.label)
    samplings = list(_samplings(pipeline, prompts, options, model.label))
    batches: list[Batch] = []
    for number, sampling in enumerate(samplings, 1):
        activity = f"Drawing picture {number:,} of {len(samplings):,} in fp32"
        drawn = model.generate([Batch((), {})], partial(_calls_while_drawing, sampling, progress, activity))
        if isinstance(drawn, Raised):
            raise NumstabError(
                f"{model.label} cannot draw a picture at full precision: {drawn.text.rstrip('.')}. If it needs "
                "more than a prompt and a picture, give its components one by one, with their arguments as arrays."
            )
        assert drawn
        batches += drawn[0]
    steps = listed(dict.fromkeys(str(sampling.arguments.get("num_inference_steps", "its")) for sampling in samplings))
    if any(map(is_autoencoder, pipeline.children())):
        note += " Its VAE also encodes each picture, as it would for img2img."
    drew = f"It drew {counted(len(samplings), 'picture')}, in {steps} steps"
    note += f" {drew}, and each call to one of its models is an input."
    return PreparedInputs(batches, [_label(batch.args[0]) for batch in batches], note.strip())


def _prompts(pipeline: PipelineModule, options: InputOptions, label: str) -> tuple[list[str], str]:
    """The user's prompts, if any, with a note on where they are from."""
    takes_a_picture = not pipeline.call_parameters.keys().isdisjoint(("image", "control_image"))
    if (options.image and not takes_a_picture) or options.target or options.is_ready_made:
        raise NumstabError(f"{label} is a pipeline that takes only prompts. For pictures, give its VAE alone.")
    data = None if options.data is None else read_data(options.data, Medium.TEXT, label)
    if data and data.medium is not Medium.TEXT:
        raise NumstabError(f"{label} is a pipeline, and takes only prompts. For arrays, give one of its components.")
    prompts = [example.text for example in data.examples] if data else [str(text) for text in options.texts or ()]
    if prompts and "prompt" not in pipeline.call_parameters:
        raise NumstabError(f"{label} takes no prompt.")
    if len(prompts) > _MOST_PROMPTS:
        raise NumstabError(f"There are {len(prompts):,} prompts, and a pipeline is given at most {_MOST_PROMPTS}.")
    return prompts, data.note if data else ""


def _samplings(pipeline: PipelineModule, prompts: list[str], options: InputOptions, label: str) -> Iterator[Sampling]:
    """The pictures to draw. They are small and take all the steps, but for the last, which is large and takes a few."""
    parameters = pipeline.call_parameters
    if options.input_size and "height" not in parameters:
        raise NumstabError(f"{label} draws pictures of one size only, so it has no use for input_size.")
    if options.with_built_in or not prompts:
        prompts = [*prompts, *_PROMPTS]
    if len(prompts) == 1:
        prompts = prompts * 2
    largest = largest_side(pipeline, options)
    usual_steps = parameters["num_inference_steps"].default if "num_inference_steps" in parameters else None
    all_steps = min(usual_steps if isinstance(usual_steps, int) else _MOST_STEPS, _MOST_STEPS)
    for seed, prompt in enumerate(prompts):
        is_last = seed == len(prompts) - 1
        side = largest if is_last else fitting_side(pipeline, min(largest, _SMALL_SIDE))
        _, drawing = list(colourful_drawings(side))[seed % 2]
        if options.image:
            drawing = ImageOps.fit(read_picture(Path(options.image)), (side, side))
        arguments = {
            "prompt": prompt,
            "class_labels": [_CLASSES[seed % 2] % _class_count(pipeline)],
            "height": side,
            "width": side,
            "num_inference_steps": min(all_steps, _FEWER_STEPS) if is_last else all_steps,
            "image": drawing,
            "control_image": drawing,
            "mask_image": Image.radial_gradient("L").resize((side, side)),
        } | dict.fromkeys(_TURNED_OFF, False)
        name = Example(prompt).label if "prompt" in parameters else f"picture {seed + 1}"
        yield Sampling(name, seed, {key: value for key, value in arguments.items() if key in parameters})


def _class_count(pipeline: Any) -> int:
    configs = (getattr(component, "config", None) for component in pipeline.children())
    return max(getattr(config, "num_embeds_ada_norm", None) or 1 for config in configs)


def _calls_while_drawing(
    sampling: Sampling, progress: Progress, activity: str, pipeline: PipelineModule, _: Batch
) -> list[Batch]:
    """Run the sampling loop on our own copy of the pipeline, and return the calls that it made."""
    calls: list[tuple[str, dict[str, Any]]] = []
    decoded: dict[str, Tensor] = {}

    def note_call(name: str, component: nn.Module, args: Any, kwargs: Any) -> None:
        progress(0, f"{activity}: call {len(calls) + 1:,}, to its {name}")
        calls.append((name, _by_keyword(component, args, kwargs)))

    def note_decoding(name: str, vae: Any, latents: Tensor, *args: Any, **kwargs: Any) -> Any:
        decoded[name] = normalised(vae, latents)
        return type(vae).decode(vae, latents, *args, **kwargs)

    with ExitStack() as hooks:
        for name, component in pipeline.named_children():
            if is_autoencoder(component):
                vars(component)["decode"] = partial(note_decoding, name, component)
            else:
                hooks.enter_context(component.register_forward_pre_hook(partial(note_call, name), with_kwargs=True))
        picture = pipeline.generate(sampling)
    if picture.ndim != 3:
        raise ValueError("what it makes is not a picture")
    pixels = torch.from_numpy(np.nan_to_num(picture)).permute(2, 0, 1)[None].contiguous() * 2 - 1
    calls += [(name, {"pixels": pixels, "latents": latents.float().cpu()}) for name, latents in decoded.items()]

    batches = []
    steps = Counter[str]()
    for name, arguments in calls:
        steps[name] += is_denoiser(pipeline.get_submodule(name))
        scalars = {key: arguments.pop(key).tolist() for key in list(arguments) if _is_scalar(arguments[key])}
        call = ComponentCall(name, sampling, max(picture.shape[:2]), steps[name] or None, scalars=scalars)
        batches.append(Batch((call,), arguments))
    last = batches.pop()
    return [*batches, Batch((replace(last.args[0], is_last=True),), last.kwargs)]


def _by_keyword(component: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """A copy of a call's arguments, each under its name."""
    arguments = dict(zip(inspect.signature(component.forward).parameters, args, strict=False)) | kwargs
    return Batch((), arguments).mapped(lambda tensor: tensor.detach().to("cpu", copy=True)).kwargs


def _is_scalar(value: Any) -> bool:
    """Whether it is one number, or one for each picture."""
    return isinstance(value, Tensor) and value.dim() < 2


def _label(call: ComponentCall) -> str:
    return (
        f"{call.component}, step {call.step}: {call.sampling.label}"
        if call.step
        else f"{call.component}: {call.sampling.label}"
    )
