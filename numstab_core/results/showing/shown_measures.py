"""The measures a user can choose to view: what each is called, means, and which way is bad."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from numstab_core.numerics.formats import FORMATS, FP32, FP64, MODEL_FORMATS, stored_format
from numstab_core.numerics.measures import DB_PER_BIT
from numstab_core.numerics.scaled.targets import table_format
from numstab_core.results.verdicts import CLEARED_DB, Thresholds
from numstab_core.results.vocabulary import Role, Verdict
from numstab_core.results.wording import figure_text

_LEAST_HARM = 1e-12  # that is drawn; less is as good as none, and would stretch a logarithmic axis


@dataclass(frozen=True)
class Measure:
    """One figure that a chart or a table can show for each row of a Run. `key` is its column, if it has one."""

    key: str
    label: str
    unit: str
    explanation: str
    higher_is_worse: bool = True
    logarithmic: bool = False
    infinite: str = "infinite"  # the word for an infinite value of it

    @property
    def title(self) -> str:
        return f"{self.label} ({self.unit})" if self.unit not in self.label.lower() else self.label

    def text(self, value: float, spec: str = ".3g") -> str:
        return figure_text(value, spec, self.unit, self.infinite)

    def of(self, table: pd.DataFrame) -> "pd.Series[float]":
        """Return each row's value of this measure."""
        if self.key == "underflow_percent":
            return 100 * table["underflow"] / (table["count"] - table["zeros"]).clip(lower=1)
        if self.key == "rms":
            return pd.Series(np.hypot(table["mean"], table["std"]), table.index)
        if self.key == "harm":
            return table["harm"].mask(table["harm"].between(0, _LEAST_HARM, "neither"), _LEAST_HARM)
        return table[self.key].astype(float)

    def rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the rows to draw.

        A tensor shows only if it has a fault where it is not judged, where it is an exact mask or buffer, and where its
        harm is drawn but was not estimated.
        """
        is_exact_mask = (table["sqnr_db"] == np.inf) & (table["is_mask"] | (table["role"] == Role.BUFFER))
        is_beside_the_point = table["exempt"] | is_exact_mask
        if self.key == "harm":
            is_beside_the_point |= table["harm"].isna()
        is_shown = ~is_beside_the_point | (table["verdict"] != Verdict.SAFE)
        return table[is_shown] if is_shown.any() else table

    def badness(self, table: pd.DataFrame) -> "pd.Series[float]":
        """Return a key to rank rows by.

        Larger is worse, and NaN is worst of all, so that no sort or maximum drops it.
        """
        return (self.of(table) * (1 if self.higher_is_worse else -1)).fillna(float("inf"))

    def limit(self, table: pd.DataFrame, thresholds: Thresholds) -> "pd.Series[float] | None":
        """Return each row's threshold in this measure, or None if the measure has none."""
        if self.key == "headroom_bits":
            return pd.Series(thresholds.min_headroom_bits, table.index)
        if self.key == "peak":  # a limit near 1e38 would flatten the chart, and is no news
            quantised = (table["recipe"] != "") & ~table["format"].isin(MODEL_FORMATS)  # its results stay in fp32
            formats = table["format"].mask(quantised, FP32.name)
            largest = formats.map({name: table_format(name).largest for name in formats.unique()})
            return largest.where(largest < 1e6 * max(table["peak"].max(), 1))
        if self.key == "harm":
            return pd.Series(thresholds.risky_kl, table.index)
        if self.key == "excess_bits":  # under a scale, it is the SQNR alone that decides
            return pd.Series(thresholds.max_excess_bits, table.index).mask(_is_scaled(table))
        # In a model run these two accumulate from op to op, so plain rounding is no yardstick for them.
        if self.key not in ("sqnr_db", "bits_lost") or (table["recipe"] != "").any() or _is_a_dump(table):
            return None
        by_excess = table["expected_db"] - DB_PER_BIT * thresholds.max_excess_bits
        decibels = by_excess.mask(_is_scaled(table), CLEARED_DB).clip(lower=CLEARED_DB)
        if self.key == "sqnr_db":
            return decibels
        precisions = {name: stored_format(name).precision for name in table["reference"].unique()}
        precision = table["reference"].map(precisions)
        return (precision - decibels / DB_PER_BIT).clip(lower=0)


MEASURES = {
    measure.key: measure
    for measure in (
        Measure(
            "harm",
            "Harm to the output",
            "",
            "What rounding this tensor alone does to the model's output, estimated from gradients: KL, or without "
            "logits, the error's energy over the output's.",
            logarithmic=True,
        ),
        Measure(
            "peak_change",
            "Change of the peak",
            "times",
            "How many times larger or smaller the largest magnitude is than at the first step.",
            logarithmic=True,
        ),
        Measure("excess_bits", "Excess loss", "bits", "Bits lost beyond what the format costs a well-behaved tensor."),
        Measure("bits_lost", "Bits lost", "bits", "The source's significand bits, less those that are still correct."),
        Measure(
            "sqnr_db",
            "SQNR",
            "dB",
            "SQNR is the signal's power over the error's, so more is better. 6 dB is one bit.",
            higher_is_worse=False,
            infinite="exact",
        ),
        Measure(
            "headroom_bits",
            "Headroom",
            "bits",
            "Headroom is how many times the largest value can double before it overflows.",
            higher_is_worse=False,
            infinite="unlimited",
        ),
        Measure("underflow_percent", "Underflow", "%", "The share of nonzero values that become zero."),
        Measure("overflow", "Overflow", "values", "Finite values that round to beyond the format's largest value."),
        Measure(
            "max_abs_error",
            "Largest error",
            "",
            "The largest change to any one value. In a floating-point format, larger values change more.",
            logarithmic=True,
        ),
        Measure(
            "max_rel_error",
            "Largest relative error",
            "",
            "The largest change to a value over its size; 1 if any value becomes zero.",
            logarithmic=True,
        ),
        Measure("share", "Share of the error", "", "The part of the output's error that this op's rounding makes."),
        Measure(
            "weights_share", "Share from weights", "", "The part of the output's error that this layer's weights make."
        ),
        Measure("inputs_share", "Share from inputs", "", "The part that rounding its inputs, keys or values makes."),
        Measure(
            "bits_dropped", "Bits dropped", "bits", "Correct bits in the op's worst input, less those in its result."
        ),
        Measure(
            "max_ulp_error", "Largest ULP error", "", "The largest error, in steps of the format.", logarithmic=True
        ),
        Measure("peak", "Peak magnitude", "", "The largest finite magnitude.", logarithmic=True),
        Measure("rms", "Root mean square", "", "The typical magnitude.", logarithmic=True),
    )
}


def _is_scaled(table: pd.DataFrame) -> "pd.Series[bool]":
    """Mark the rows that are in a scaled format, or of a trace under a quantised scheme."""
    return ~table["format"].isin([*FORMATS, FP64.name])


def _is_a_dump(table: pd.DataFrame) -> bool:
    """Whether the table compares the activations of two runs."""
    return bool(((table["op"] == "compare") & (table["role"] == Role.ACTIVATION)).all())


def measures_of(table: pd.DataFrame, first: str) -> list[str]:
    """List the keys of the measures that a table has values for, with `first` in front."""
    optional = ("harm", "peak_change", "share", "weights_share", "inputs_share", "bits_dropped", "max_ulp_error")
    keys = [key for key in MEASURES if key not in optional or (key in table and table[key].notna().any())]
    return sorted(keys, key=lambda key: key != first)


def telling_measure(table: pd.DataFrame, thresholds: Thresholds) -> Measure:
    """The measure that shows most about these stored tensors.

    That is the one by which the worst of them fails, or else their harm to the output. Healthy tensors all lose the
    same number of bits to a floating-point format, and differ only in how large their errors are.
    """
    judged = table[~table["exempt"]]
    troubled = judged[judged["verdict"] != Verdict.SAFE]
    if (troubled["verdict"] == Verdict.UNSAFE).any():
        troubled = troubled[troubled["verdict"] == Verdict.UNSAFE]
    if (troubled["headroom_bits"] <= thresholds.min_headroom_bits).any():
        return MEASURES["headroom_bits"]
    if judged["harm"].notna().any():
        return MEASURES["harm"]
    is_exact = (judged["sqnr_db"] == np.inf).all()
    if is_exact:
        return MEASURES["peak"]
    return MEASURES["sqnr_db" if len(troubled) or _is_scaled(judged).any() else "max_abs_error"]


def with_peak_change(table: pd.DataFrame) -> pd.DataFrame:
    """Add the `peak_change` column to a table with steps. It needs all of a tensor's steps at once."""
    peaks = table["peak"].where(table["peak"] > 0)
    by_step = table[["step", "name", "format", "rank"]].sort_values("step", kind="stable")
    first = peaks[by_step.index].groupby([by_step[key] for key in ("name", "format", "rank")]).transform("first")
    ratio = (peaks / first).fillna(1.0)
    return table.assign(peak_change=np.maximum(ratio, 1 / ratio))
