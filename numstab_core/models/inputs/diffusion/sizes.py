"""The sizes of the pictures that a diffusers model is run on."""

import inspect
import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from numstab_core.backends.torch.diffusion.autoencoder import is_autoencoder
from numstab_core.backends.torch.diffusion.loading_rules import components_of
from numstab_core.backends.torch.diffusion.pipeline import PipelineModule
from numstab_core.base.errors import NumstabError
from numstab_core.models.inputs.prompt import InputOptions

USUAL_SIDE = 512  # pixels. The check for values that grow with the size answers for larger pictures.
_SMALL_SIDE = 256
_LARGEST_SIDE = 4096
_USUAL_COMPRESSION = 8  # pixels to a latent, along a side
_FLUX_LATENT_SIDE = 128  # for the transformers whose config gives none


def is_denoiser(component: nn.Module) -> bool:
    return "timestep" in inspect.signature(component.forward).parameters


def compression(model: nn.Module) -> int:
    """How many pixels a latent stands for, along a side. It is 1 for a denoiser that works on pixels."""
    components: list[Any] = list(components_of(model).values())
    vae = next(filter(is_autoencoder, components), None)
    if vae is None:
        return 1 if components[0].config.get("in_channels") in (1, 3) else _USUAL_COMPRESSION
    stages = next((vae.config[key] for key in vae.config if key.endswith("block_out_channels")), None)
    return int(2 ** (len(stages) - 1)) if stages else _USUAL_COMPRESSION


def native_side(model: nn.Module) -> int:
    """The side of the pictures that the model was made for, in pixels."""
    denoiser: Any = next(filter(is_denoiser, components_of(model).values()), None)
    if denoiser is None:
        config: Any = model.config
        return max(int(np.max(config.get("sample_size") or 0)), 0) or USUAL_SIDE
    return int(np.max(denoiser.config.get("sample_size") or _FLUX_LATENT_SIDE)) * compression(model)


def largest_side(model: nn.Module, options: InputOptions) -> int:
    """The side of the largest built-in picture."""
    if options.input_size and options.input_size > _LARGEST_SIDE:
        raise NumstabError(
            f"input_size is {options.input_size:,} pixels on a side, and the limit is {_LARGEST_SIDE:,}."
        )
    usual = _SMALL_SIDE if options.with_small_pictures or options.most_built_in else USUAL_SIDE
    return fitting_side(model, options.input_size or min(native_side(model), usual))


def fitting_side(model: nn.Module, side: int) -> int:
    """The nearest side that the model takes. A denoiser halves its latents a few times more."""
    step = math.lcm(8, compression(model) * (4 if isinstance(model, PipelineModule) or is_denoiser(model) else 1))
    return max(round(side / step), 1) * step


def pixel_values(picture: Image.Image, colours: int = 3) -> Tensor:
    """A batch of this one picture, from -1 to 1."""
    levels = np.atleast_3d(np.array(picture.convert("L" if colours == 1 else "RGB")))
    return torch.from_numpy(levels).permute(2, 0, 1)[None].contiguous() / 127.5 - 1
