"""The picture example: a tiny VAE that has learnt to draw, and whose pictures are black in fp16.

As in SDXL's, its decoder's residual stream is huge. A norm follows, so in fp32 nothing shows it.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from numstab_core.backends.torch.diffusion.library import library
from numstab_core.models.inputs.vision.drawings import colourful_drawings

_SIDE = 16  # of the pictures that it learns from
_STEPS = 150
_STREAM_FACTOR = 2.0**17
_STREAM_WRITERS = ("conv_in", "conv2")


def write_vae(folder: Path) -> Path:
    vae = library().AutoencoderKL(
        block_out_channels=[8], norm_num_groups=1, mid_block_add_attention=False, sample_size=64, force_upcast=False
    )
    _train(vae)
    for name, weight in vae.decoder.requires_grad_(False).named_parameters():
        if any(writer in name for writer in _STREAM_WRITERS):
            weight *= _STREAM_FACTOR
    vae.save_pretrained(folder)
    return folder


def _train(vae: Any) -> None:
    pixels = np.stack([np.asarray(picture) for _, picture in colourful_drawings(_SIDE)])
    pictures = torch.from_numpy(pixels).movedim(-1, 1) / 127.5 - 1
    optimizer = torch.optim.Adam(vae.parameters(), lr=1e-2)
    for _ in range(_STEPS):
        nn.functional.mse_loss(vae(pictures).sample, pictures).backward()
        optimizer.step()
        optimizer.zero_grad()
