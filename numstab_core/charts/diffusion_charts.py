"""The charts of a model that draws: two pictures with their difference, and the error along the denoising steps."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import NDArray
from PIL import Image
from plotly.subplots import make_subplots

from numstab_core.base.errors import NumstabError
from numstab_core.charts.parts.style import ACCENT, MARKS, SCALE, VERDICT_COLOURS, finish, plain
from numstab_core.results.details import DenoisingStep, PicturePair
from numstab_core.results.verdicts import Thresholds

STEPS_CAPTION = (
    "Each step gets the reference's latents, so its error is its own. Where steps share a timestep, the worst is "
    "drawn. The dashed line is where a step becomes risky."
)
_WORST_LEVELS = 64  # of 255: the difference that gets the strongest colour
_MOST_PIXELS = 1 << 20


def pictures_chart(pair: PicturePair, format: str) -> go.Figure:
    """Draw the reference's picture, the candidate's and their difference, which zoom together."""
    reference, candidate = _levels(pair.reference), _levels(pair.candidate)
    lost = f": {pair.not_finite:.0%} NaN or infinite" if pair.not_finite else ""
    figure = make_subplots(1, 3, subplot_titles=["Reference", plain(f"{format}{lost}"), "Difference"])
    for column, png in enumerate((pair.reference, pair.candidate), 1):
        figure.add_image(source=f"data:image/png;base64,{png}", hoverinfo="skip", row=1, col=column)
    if reference.shape == candidate.shape:
        figure.add_heatmap(
            z=abs(candidate - reference).max(-1).astype(np.uint8),
            zmin=0,
            zmax=_WORST_LEVELS,
            colorscale=[(position, f"rgba{colour}") for position, colour in SCALE.items()],
            colorbar={"title": "Levels<br>of 255", "thickness": 12},
            hovertemplate="Row %{y}, column %{x}<br>Off by %{z} of 255<extra></extra>",
            row=1,
            col=3,
        )
    figure.update_xaxes(visible=False, constrain="domain")
    figure.update_yaxes(visible=False, constrain="domain", autorange="reversed")
    figure.update_layout(yaxis3_scaleanchor="x3").update_annotations(font_size=14)
    return finish(figure, 280).update_layout(margin_t=28)


def _levels(png: str) -> NDArray[np.int16]:
    """Decode a picture. It may be from an uploaded result."""
    try:
        image: Any = Image.open(io.BytesIO(base64.b64decode(png, validate=True)), formats=["PNG"])
        if image.width * image.height > _MOST_PIXELS:
            raise ValueError("too large")
        return np.asarray(image.convert("RGB"), np.int16)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise NumstabError("A picture in this result is damaged.") from error


def worst_steps(steps: Sequence[DenoisingStep]) -> pd.DataFrame:
    """A row for each timestep, from the first to the last, with the worst call at it."""
    rows = pd.DataFrame(step.as_dict() for step in steps).sort_values("sqnr_db", na_position="first")
    return rows.drop_duplicates("timestep").sort_values("timestep", ascending=False).reset_index(drop=True)


def steps_chart(steps: Sequence[DenoisingStep], thresholds: Thresholds) -> go.Figure:
    """Draw the denoiser's SQNR from pure noise, on the left, to the finished picture."""
    rows = worst_steps(steps)
    timesteps, failed = rows["timestep"], rows["sqnr_db"].isna()
    figure = go.Figure()
    figure.add_scatter(
        x=timesteps,
        y=rows["sqnr_db"],
        name="denoiser's prediction",
        mode="lines+markers",
        marker={"size": 5},
        line={"color": ACCENT},
        hovertemplate="Timestep %{x:.0f}<br>SQNR: %{y:.1f} dB<extra></extra>",
    )
    figure.add_scatter(
        x=[timesteps.max(), timesteps.min()],
        y=[thresholds.risky_sqnr_db] * 2,
        name="risky",
        mode="lines",
        line={"color": VERDICT_COLOURS["risky"], "dash": "dash", "width": 1},
        hoverinfo="skip",
    )
    if failed.any():
        figure.add_scatter(
            x=timesteps[failed],
            y=np.zeros(failed.sum()),
            name="fails",
            cliponaxis=False,
            mode="markers",
            marker={"symbol": MARKS["nan"].symbol, "color": VERDICT_COLOURS["unsafe"], "size": 11},
            hovertemplate="Timestep %{x:.0f}<br>NaN, infinity or an exception<extra></extra>",
        )
    figure.update_xaxes(title="Timestep, from noise to picture", autorange="reversed")
    return finish(figure.update_yaxes(title="SQNR (dB), worse →", autorange="reversed", rangemode="tozero"), 320)
