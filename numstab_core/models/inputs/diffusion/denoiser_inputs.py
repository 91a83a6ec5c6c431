"""The inputs of a UNet or a diffusion transformer that comes without its pipeline."""

import inspect
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numstab_core.backends.torch.diffusion.diffusers_model import DiffusersModel
from numstab_core.base.errors import NumstabError
from numstab_core.models.inputs.array_inputs import array_inputs
from numstab_core.models.inputs.data_files import Medium, read_data
from numstab_core.models.inputs.diffusion.sizes import compression, is_denoiser, largest_side, pixel_values
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs
from numstab_core.models.inputs.vision.drawings import colourful_drawings

_LAST_TIMESTEP = 999
_STEPS = 51  # so that they are 20 apart
_TEXT_TOKENS = 77
_TEXT_WIDTHS = ("caption_channels", "joint_attention_dim", "encoder_hid_dim", "cross_attention_dim")
_SIZE_IDS = 6  # SDXL's: the original size, the crop's corner and the target size
_GUIDANCE = 3.5


def denoiser_inputs(model: DiffusersModel, options: InputOptions) -> PreparedInputs:
    """The user's arrays, or else drawings under less and less noise, with made-up text features."""
    denoiser: Any = model.module
    if options.data is not None:
        return array_inputs(denoiser, read_data(options.data, Medium.ARRAYS, model.label))
    advice = f"{model.label} is one part of a pipeline. Give the whole pipeline, or this part's arguments as arrays."
    if options.text is not None or options.image or options.target or not is_denoiser(denoiser):
        raise NumstabError(advice)
    side = largest_side(denoiser, options)
    drawings = [picture for _, picture in colourful_drawings(side // compression(denoiser))]
    generator = torch.Generator().manual_seed(0)
    batches, labels = [], []
    timesteps = np.linspace(_LAST_TIMESTEP, 0, options.most_built_in or _STEPS).round().astype(int).tolist()
    for index, timestep in enumerate(timesteps):
        batches.append(_arguments(denoiser, pixel_values(drawings[index % len(drawings)]), timestep, side, generator))
        labels.append(f"timestep {timestep}")
    try:
        inspect.signature(denoiser.forward).bind(**batches[0])
    except TypeError as error:
        raise NumstabError(f"numstab cannot make all the arguments of this model. {advice}") from error
    if compression(denoiser) == 1 and batches[0].keys() == {"sample", "timestep"}:
        return PreparedInputs(batches, labels, "The inputs are built-in drawings under noise.")
    note = "The latents and the text's features are made up. For real ones, give the whole pipeline."
    return PreparedInputs(batches, labels, note, is_made_up=True)


def _arguments(denoiser: Any, pixels: Tensor, timestep: int, side: int, generator: torch.Generator) -> dict[str, Any]:
    """One call's arguments, by the names in the denoiser's forward and the sizes in its config."""
    config, parameters = denoiser.config, inspect.signature(denoiser.forward).parameters

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    is_packed = "img_ids" in parameters  # as in Flux, where each token is 2 by 2 latents
    channels = config["in_channels"] // 4 if is_packed else config["in_channels"]
    clean = pixels[:, torch.arange(channels) % 3]
    angle = math.pi / 2 * timestep / _LAST_TIMESTEP
    latents = math.cos(angle) * clean + math.sin(angle) * noise(*clean.shape)
    arguments: dict[str, Any] = {next(iter(parameters)): latents, "timestep": torch.tensor([timestep])}

    text_width = next((config[key] for key in _TEXT_WIDTHS if isinstance(config.get(key), int)), None)
    if text_width:
        arguments["encoder_hidden_states"] = noise(1, _TEXT_TOKENS, text_width)
    if "pooled_projections" in parameters:
        arguments["pooled_projections"] = noise(1, config["pooled_projection_dim"])
    classes = config.get("num_class_embeds") or config.get("num_embeds_ada_norm")
    if classes and "class_labels" in parameters:
        arguments["class_labels"] = torch.tensor([timestep % classes])
    if config.get("addition_embed_type") == "text_time":
        width = config["projection_class_embeddings_input_dim"] - _SIZE_IDS * config["addition_time_embed_dim"]
        sizes = torch.tensor([[side, side, 0.0, 0.0, side, side]])
        arguments["added_cond_kwargs"] = {"text_embeds": noise(1, width), "time_ids": sizes}
    elif "caption_channels" in config and "added_cond_kwargs" in parameters:  # as in PixArt
        arguments["added_cond_kwargs"] = {"resolution": torch.tensor([[side, side]]), "aspect_ratio": torch.ones(1, 1)}
    if is_packed:
        positions = torch.arange(latents.shape[-1] // 2.0)
        arguments |= {
            "hidden_states": torch.pixel_unshuffle(latents, 2).flatten(2).mT.contiguous(),
            "timestep": torch.tensor([timestep / 1000]),
            "img_ids": torch.cartesian_prod(torch.zeros(1), positions, positions),
            "txt_ids": torch.zeros(_TEXT_TOKENS, 3),
            "guidance": torch.tensor([_GUIDANCE]) if config.get("guidance_embeds") else None,
        }
    return arguments
