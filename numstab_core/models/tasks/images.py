"""Models that take a picture."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from numstab_core.base.errors import NumstabError
from numstab_core.files.readers.dispatch import SUFFIXES
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.models.tasks.task import Inputs, PretrainedTask, Prompt

_MOST_VALUES = 1 << 26


class ImageTask(PretrainedTask):
    input_name = "pixel_values"

    @classmethod
    def serves(cls, model: Any) -> bool:
        return super().serves(model) and not model.config.is_encoder_decoder

    def inputs(self, model: Any, prompt: Prompt) -> Inputs:
        if prompt.texts or prompt.target:
            raise NumstabError(f"{self.label} takes an image, not text.")
        if prompt.image and str(prompt.image).lower().endswith(SUFFIXES):
            return Inputs([{"pixel_values": _stored_pixels(prompt.image)}])
        if not (self.folder / "preprocessor_config.json").is_file():
            raise NumstabError("There is no preprocessor_config.json to prepare an image by. Add it, or give a tensor.")
        if prompt.image:
            image, note = _picture(Path(prompt.image)), ""
        else:
            image = Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 40).convert("RGB")
            note = "The input is a built-in synthetic image, which may hide what a photograph would show."
        processor = AutoImageProcessor.from_pretrained(self.folder, config=model.config, trust_remote_code=False)
        return Inputs([{"pixel_values": processor(image, return_tensors="pt")["pixel_values"]}], note)


def _picture(path: Path) -> Image.Image:
    try:
        return Image.open(path).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, too large or of an unknown kind"
        raise NumstabError(f"{path.name} cannot be read as a picture: {cause}.") from error


def _stored_pixels(file: str | os.PathLike[str]) -> torch.Tensor:
    tensor = next(iter(open_source(Path(file), ReadOptions()).checkpoints[0].tensors.values()))
    if len(tensor.shape) not in (3, 4) or tensor.size > _MOST_VALUES:
        raise NumstabError(f"{Path(file).name} has shape {list(tensor.shape)}, not ([batch,] channels, height, width).")
    return torch.tensor(tensor.read(0, tensor.size).astype(np.float32)).reshape(-1, *tensor.shape[-3:])
