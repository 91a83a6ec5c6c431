"""A diffusers pipeline as one torch module, which can run its sampling loop, or repeat one call from that loop."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from numstab_core.backends.torch.diffusion.autoencoder import is_autoencoder, with_both_halves
from numstab_core.backends.torch.diffusion.library import diffusers_silenced

_TEXT_FEATURES = ("last_hidden_state", "text_embeds")  # what pipelines take from a text encoder


@dataclass(frozen=True)
class Sampling:
    """One picture that a pipeline is asked for."""

    label: str
    seed: int
    arguments: dict[str, Any] = field(repr=False)  # of the pipeline's call


@dataclass(frozen=True)
class ComponentCall:
    """Says which call of a sampling loop a batch repeats. The batch's keyword arguments are that call's."""

    component: str
    sampling: Sampling
    side: int  # of the picture, in pixels
    step: int | None = None  # of a denoiser, from 1
    is_last: bool = False  # of its sampling loop
    # Timesteps and the like, as numbers, since a pipeline does not cast those with the model's other inputs.
    scalars: dict[str, Any] = field(default_factory=dict)


class PipelineModule(nn.Module):
    """Holds a pipeline's models under their own names, such as `unet` and `vae`. It leaves the originals alone."""

    def __init__(self, pipeline_class: Any, components: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """`components` include the tokenizers and the scheduler, and `settings` are the constructor's other options."""
        super().__init__()
        self.pipeline_class = pipeline_class
        others = dict(settings)
        for name, component in components.items():
            if isinstance(component, nn.Module):
                self.add_module(name, with_both_halves(component) if is_autoencoder(component) else component)
            else:
                others[name] = component
        # A copy of the module shares a function, and tokenizers are slow to copy.
        self.other_arguments: Callable[[], dict[str, Any]] = lambda: others

    def forward(self, call: ComponentCall, /, **arguments: Any) -> dict[str, Tensor]:
        """Repeat one call, and return its outputs by name."""
        component: Any = self.get_submodule(call.component)
        scalars = {name: torch.tensor(value, device=component.device) for name, value in call.scalars.items()}
        output = component(**arguments, **scalars)
        if is_autoencoder(component):
            return dict(output)
        features = [name for name in _TEXT_FEATURES if isinstance(output, Mapping) and name in output]
        if features:
            return {f"{call.component}.{name}": output[name] for name in features}
        return {call.component: output if isinstance(output, Tensor) else output[0]}

    def generate(self, sampling: Sampling) -> NDArray[np.float32]:
        """Run the pipeline's own loop. The picture has rows, columns and colours from 0 to 1, and keeps any NaN."""
        others = self.other_arguments()
        schedulers = {name: copy.deepcopy(value) for name, value in others.items() if hasattr(value, "set_timesteps")}
        generator = torch.Generator().manual_seed(sampling.seed)
        with diffusers_silenced():
            pipeline = self.pipeline_class(**others | schedulers, **dict(self.named_children()))
            pipeline.set_progress_bar_config(disable=True)
            output = pipeline(**sampling.arguments, generator=generator, output_type="np")
        return np.asarray(output.images[0], np.float32)

    @property
    def call_parameters(self) -> Mapping[str, inspect.Parameter]:
        """What the pipeline takes when it is asked for a picture."""
        return inspect.signature(self.pipeline_class.__call__).parameters
