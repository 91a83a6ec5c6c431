"""The thresholds that every command which judges a running model takes."""

from typing import Annotated, Any

import typer

from numstab_core.results.verdicts import Thresholds


def _option(meaning: str) -> Any:
    return typer.Option(help=meaning, rich_help_panel="Thresholds")


RiskyKlOption = Annotated[float, _option("Logits with a higher KL are risky.")]
UnsafeKlOption = Annotated[float, _option("Logits with a higher KL are unsafe.")]
RiskySqnrOption = Annotated[float, _option("Other outputs with a lower SQNR are risky.")]
UnsafeSqnrOption = Annotated[float, _option("Other outputs with a lower SQNR are unsafe.")]
HeadroomOption = Annotated[float, _option("An op that comes nearer to overflowing is risky.")]


def thresholds_given(
    risky_kl: float, unsafe_kl: float, risky_sqnr_db: float, unsafe_sqnr_db: float, min_headroom_bits: float
) -> dict[str, Any]:
    """Those that the user has changed, as keywords for the command's Python function."""
    values = {
        "risky_kl": risky_kl,
        "unsafe_kl": unsafe_kl,
        "risky_sqnr_db": risky_sqnr_db,
        "unsafe_sqnr_db": unsafe_sqnr_db,
        "min_headroom_bits": min_headroom_bits,
    }
    return {name: value for name, value in values.items() if value != getattr(Thresholds, name)}
