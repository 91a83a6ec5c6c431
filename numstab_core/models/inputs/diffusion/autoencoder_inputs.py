"""The inputs of a VAE: pictures, each with the latents that its own encoder gives at full precision."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from torch import Tensor, nn

from numstab_core.backends.torch.diffusion.autoencoder import encode
from numstab_core.backends.torch.diffusion.diffusers_model import DiffusersModel
from numstab_core.backends.torch.workload import Batch, Workload, fresh, infer
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.models.inputs.array_inputs import arrays_of
from numstab_core.models.inputs.data_files import Medium, read_data
from numstab_core.models.inputs.diffusion.sizes import USUAL_SIDE, fitting_side, largest_side, pixel_values
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs, blank_note
from numstab_core.models.inputs.vision.drawings import colourful_drawings
from numstab_core.models.inputs.vision.picture_files import is_one_colour, read_picture

_SMALL_SIDE = 128  # these come first, and give a first verdict in seconds
_SMALL_PICTURES = 6
_MEDIUM_SIDE = 256
_BUILT_IN = "The inputs are built-in drawings, which may hide what photographs would show."


def autoencoder_inputs(model: DiffusersModel, options: InputOptions, progress: Progress) -> PreparedInputs:
    """Make a batch of each of the user's pictures, or else of the built-in ones."""
    if options.text is not None or options.target:
        raise NumstabError(f"{model.label} takes pictures, not text.")
    if options.data is None and not options.image:
        pictures, note = list(islice(_built_in(model.module, options), options.most_built_in)), _BUILT_IN
    else:
        pictures, note = _users_pictures(model, options)
    batches: list[dict[str, Tensor]] = []
    for label, pixels in pictures:
        progress(0, f"Encoding picture {len(batches) + 1:,} of {len(pictures):,}, {label}")
        batches.append({"pixels": pixels, "latents": latents_of(model, pixels)})
    return PreparedInputs(batches, [label for label, _ in pictures], note)


def latents_of(model: DiffusersModel, pixels: Tensor) -> Tensor:
    batches = model.workload([Batch((pixels,), {})]).batches
    workload = Workload(model.wide_module, batches, call=lambda vae, batch: encode(vae, *batch.args))
    latents: Tensor = infer(fresh(workload), model.device)[0]
    return latents.float().cpu()


def _built_in(vae: nn.Module, options: InputOptions) -> Iterator[tuple[str, Tensor]]:
    """Several small drawings, and then ever fewer larger ones."""
    largest = largest_side(vae, options)
    counts = {largest: 1} | {min(_MEDIUM_SIDE, largest): 2} | {min(_SMALL_SIDE, largest): _SMALL_PICTURES}
    for side, count in sorted(counts.items()):
        first = 1 if count == 1 else 0
        for name, picture in islice(colourful_drawings(side), first, first + count):
            yield f"{name}, {side:,} pixels on a side", pixel_values(picture, _colours(vae))


def _users_pictures(model: DiffusersModel, options: InputOptions) -> tuple[list[tuple[str, Tensor]], str]:
    """The pictures in the user's files, with a note on what was read."""
    data = read_data(options.image or options.data or (), Medium.PICTURES, model.label)
    if data.medium is Medium.ARRAYS:
        return [(file.name, _stored_pixels(file)) for file in data.files], data.note
    pictures, blank = [], []
    for file in data.files:
        picture = read_picture(file)
        if is_one_colour(picture):
            blank.append(file.name)
        else:
            pictures.append((file.name, pixel_values(_fitted(picture, model.module), _colours(model.module))))
    note = f"{data.note} Any that has more pixels than {USUAL_SIDE} by {USUAL_SIDE} is scaled down to that."
    return pictures, note + blank_note(blank, len(pictures), "all of one colour")


def _fitted(picture: Image.Image, vae: nn.Module) -> Image.Image:
    scale = min(USUAL_SIDE / (picture.width * picture.height) ** 0.5, 1)
    width, height = (fitting_side(vae, round(scale * side)) for side in picture.size)
    return ImageOps.fit(picture, (width, height))


def _stored_pixels(file: Path) -> Tensor:
    arrays = list(arrays_of(file).values())
    if len(arrays) != 1 or arrays[0].dim() != 4 or not arrays[0].is_floating_point():
        raise NumstabError(f"{file.name} must hold one array of pictures, colours, rows and columns, from -1 to 1.")
    return arrays[0].float()


def _colours(vae: Any) -> int:
    return int(vae.config.get("in_channels", 3))
