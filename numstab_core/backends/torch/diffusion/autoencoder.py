"""Runs a VAE as pipelines do: its encoder on a picture, and its decoder on latents."""

import copy
from types import MethodType
from typing import Any

from torch import Tensor, nn

PICTURE = "picture"  # the name of the decoder's output
LATENTS = "latents"  # and of the encoder's


def is_autoencoder(component: Any) -> bool:
    return isinstance(component, nn.Module) and hasattr(component, "encode") and hasattr(component, "decode")


def asks_for_fp32(component: Any) -> bool:
    """Whether its config has `force_upcast`, on which some pipelines take it from fp16 back to fp32."""
    return is_autoencoder(component) and bool(component.config.get("force_upcast"))


def with_both_halves(vae: Any) -> nn.Module:
    """The VAE with `encode_and_decode` as its forward pass, and without `force_upcast`. It shares the weights."""
    view = copy.copy(vae)
    view.forward = MethodType(encode_and_decode, view)
    if asks_for_fp32(view):
        view.register_to_config(force_upcast=False)
    module: nn.Module = view
    return module


def encode_and_decode(vae: Any, pixels: Tensor, latents: Tensor) -> dict[str, Tensor]:
    """Run each half on its own input, so that a fault in the encoder cannot hide one in the decoder."""
    scale, shift = _normalisation(vae)
    (picture, *_) = vae.decode(latents / scale + shift, return_dict=False)
    return {PICTURE: picture, LATENTS: encode(vae, pixels)}


def encode(vae: Any, pixels: Tensor) -> Tensor:
    """A picture's latents, as a denoiser gets them."""
    (encoded, *_) = vae.encode(pixels, return_dict=False)
    return normalised(vae, encoded if isinstance(encoded, Tensor) else encoded.sample())


def normalised(vae: Any, latents: Tensor) -> Tensor:
    """The latents that the decoder takes, in the units of a denoiser."""
    scale, shift = _normalisation(vae)
    return (latents - shift) * scale


def _normalisation(vae: Any) -> tuple[float, float]:
    return vae.config.get("scaling_factor") or 1.0, vae.config.get("shift_factor") or 0.0
