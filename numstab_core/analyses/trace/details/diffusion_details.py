"""What a trace or a diff shows of a model that draws: the two pictures, and the error at each denoising step."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from numstab_core.backends.torch.diffusion.autoencoder import PICTURE
from numstab_core.engine.batch_metrics import pool_batches
from numstab_core.engine.evaluate import Evaluation
from numstab_core.engine.executable import Raised
from numstab_core.engine.tracing.worst_batches import NEARLY_AS_BAD
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.tasks.diffusion import DiffusionTask, call_of, drift, timestep_of
from numstab_core.results.details import DenoisingStep, DiffusionDetails, PicturePair

Picture = NDArray[Any]  # rows, columns and colours, from 0 to 1

_SHOWN_SIDE = 256  # pixels


def diffusion_details(model: LoadedModel, evaluation: Evaluation) -> DiffusionDetails | None:
    """None unless the model is one of diffusers'."""
    task = model.task
    if not isinstance(task, DiffusionTask):
        return None
    pictures = _sampled_pictures(evaluation) or _decoded_pictures(model, task, evaluation)
    would_upcast = task.has_force_upcast and evaluation.candidate.precision.format == "fp16"
    return DiffusionDetails(pictures, list(_steps(evaluation)), would_upcast)


def _steps(evaluation: Evaluation) -> Iterator[DenoisingStep]:
    for batch, metrics in zip(evaluation.batches, evaluation.batch_metrics, strict=True):
        call, timestep = call_of(batch), timestep_of(batch)
        if timestep is not None:
            component, picture = (call.component, call.sampling.seed + 1) if call else ("", 1)
            yield DenoisingStep(component, picture, timestep, pool_batches([metrics]).sqnr_db)


def _sampled_pictures(evaluation: Evaluation) -> PicturePair | None:
    """The two that differ most, of those that each side drew with its own sampling loop."""
    generation = evaluation.generation
    if generation is None or isinstance(generation.reference, Raised) or isinstance(generation.candidate, Raised):
        return None
    pairs = zip(map(call_of, evaluation.batches), generation.reference, generation.candidate, strict=True)
    drawn = [(call.sampling.label, expected, given) for call, expected, given in pairs if call and call.is_last]
    label, expected, given = max(drawn, key=lambda pictures: drift(pictures[1], pictures[2]))
    return _pair(label, expected, given)


def _decoded_pictures(model: LoadedModel, task: DiffusionTask, evaluation: Evaluation) -> PicturePair | None:
    """What the two decoders make of one of the worst inputs. Its size is the nearest to that at which it is shown."""
    batches, harms = evaluation.batches, evaluation.harms()
    of_vae = [index for index, batch in enumerate(batches) if "latents" in batch.kwargs]
    if not of_vae:
        return None
    least_harm = NEARLY_AS_BAD * max(harms[index] for index in of_vae)
    worst = (index for index in of_vae if harms[index] >= least_harm)
    index = min(worst, key=lambda index: abs(task.side_of(batches[index]) - _SHOWN_SIDE))
    (reference,), (candidate,) = (side.run([batches[index]]) for side in (evaluation.reference, evaluation.candidate))
    if candidate.raised:
        return None
    decoded = (
        side.outputs[0][PICTURE][0].float().permute(1, 2, 0).numpy(force=True) for side in (reference, candidate)
    )
    return _pair(model.label_of(index), *((picture + 1) / 2 for picture in decoded))


def _pair(label: str, reference: Picture, candidate: Picture) -> PicturePair:
    return PicturePair(label, _png(reference), _png(candidate), not_finite=float((~np.isfinite(candidate)).mean()))


def _png(picture: Picture) -> str:
    levels = (255 * np.nan_to_num(picture).clip(0, 1)).round().astype(np.uint8)
    image = Image.fromarray(levels[..., :3] if levels.shape[-1] >= 3 else levels[..., 0]).convert("RGB")
    image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE), Image.Resampling.NEAREST)  # smoothing would hide the noise
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
