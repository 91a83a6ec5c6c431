"""The thresholds that every command which judges a running model takes."""

from typing import Annotated, Any

import typer

from numstab_core.results.verdicts import Thresholds


def _option(meaning: str, default: float) -> Any:
    return typer.Option(help=meaning, show_default=f"{default:g}", rich_help_panel="Thresholds")


RiskyKlOption = Annotated[float | None, _option("Logits with a higher KL are risky.", Thresholds.risky_kl)]
UnsafeKlOption = Annotated[float | None, _option("Logits with a higher KL are unsafe.", Thresholds.unsafe_kl)]
RiskySqnrOption = Annotated[
    float | None, _option("Other outputs with a lower SQNR are risky.", Thresholds.risky_sqnr_db)
]
UnsafeSqnrOption = Annotated[
    float | None, _option("Other outputs with a lower SQNR are unsafe.", Thresholds.unsafe_sqnr_db)
]
HeadroomOption = Annotated[
    float | None, _option("An op that comes nearer to overflowing is risky.", Thresholds.min_headroom_bits)
]


def thresholds_given(
    risky_kl: float | None,
    unsafe_kl: float | None,
    risky_sqnr_db: float | None,
    unsafe_sqnr_db: float | None,
    min_headroom_bits: float | None,
) -> dict[str, Any]:
    """Those that the user has set, as keywords for the command's Python function."""
    values = {
        "risky_kl": risky_kl,
        "unsafe_kl": unsafe_kl,
        "risky_sqnr_db": risky_sqnr_db,
        "unsafe_sqnr_db": unsafe_sqnr_db,
        "min_headroom_bits": min_headroom_bits,
    }
    return {name: value for name, value in values.items() if value is not None}
