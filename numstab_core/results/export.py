"""A Run as strict JSON, and any table as CSV that is safe to open in a spreadsheet."""

import json
import math
from typing import Any

import numpy as np
import pandas as pd

from numstab_core.results.run import Run, conclusions
from numstab_core.results.summaries import format_summaries

_PER_FORMAT = (
    "verdict", "sqnr_db", "expected_db", "max_abs_error", "max_rel_error", "overflow", "underflow",
    "bits", "bits_lost", "excess_bits", "headroom_bits", "bytes_after", "lost_updates", "lost_moments",
)  # fmt: skip
_PER_TENSOR = (
    "name", "step", "shape", "dtype", "op_type", "role", "count", "nan", "inf", "zeros", "min", "max", "mean", "std",
    "bytes_before", "first_exponent", "exponents",
)  # fmt: skip


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)  # "NaN", "Infinity" or "-Infinity"
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return _strict(value.tolist())
    return None if value is pd.NA else value


def strict_json(value: Any) -> str:
    """JSON that every parser takes: numbers that are not finite become strings."""
    return json.dumps(_strict(value), allow_nan=False, indent=1)


def _scan_body(run: Run) -> dict[str, Any]:
    tensors: dict[Any, dict[str, Any]] = {}
    for row in run.table.to_dict("records"):
        tensor = tensors.setdefault(
            (row["step"], row["name"]), {key: row[key] for key in _PER_TENSOR} | {"formats": {}}
        )
        tensor["formats"][row["format"]] = {key: row[key] for key in _PER_FORMAT}
    formats = {summary.format: vars(summary) for summary in format_summaries(run)}
    return {"formats": formats, "tensors": list(tensors.values())}


def _records(table: pd.DataFrame, columns: str) -> list[dict[Any, Any]]:
    return table[columns.split()].to_dict("records")


def _body(run: Run) -> dict[str, Any]:
    if run.kind == "scan":
        return _scan_body(run)
    if run.kind in ("training", "history"):
        own = "rank lost_updates lost_moments" if run.kind == "training" else "op seconds"
        values = "count nan inf zeros min max mean std overflow underflow sqnr_db excess_bits headroom_bits"
        return {"tensors": _records(run.table, f"step name op_type role format verdict {values} {own}")}
    shared = (
        "name op_type role shape dtype verdict nan inf overflow underflow mismatched sqnr_db bits bits_lost excess_bits"
    )
    if run.kind == "trace":
        own = "module op line peak headroom_bits bits_in bits_dropped share share_basis"
        return {"ops": _records(run.table, f"{shared} {own}")}
    own = "format reference max_abs_error max_rel_error max_ulp_error cosine"
    return {
        "tensors": _records(run.table, f"{shared} {own}" + (" step seconds metadata" if run.kind == "tracker" else ""))
    }


def to_json(run: Run) -> str:
    return strict_json({"verdict": run.verdict} | conclusions(run) | run.details | _body(run))


def as_text_cells(table: pd.DataFrame) -> pd.DataFrame:
    """The table with its lists, such as shapes, written out."""
    lists = [column for column in ("shape", "exponents") if column in table]
    return table.assign(**{column: [str(value) for value in table[column].tolist()] for column in lists})


def defuse(table: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    text = [column for column in table if pd.api.types.infer_dtype(table[column]) == "string"]
    return table.assign(**{str(c): table[c].str.replace(r"^(\s*[=+\-@]|[\t\r])", r"'\1", regex=True) for c in text})


def to_csv(table: pd.DataFrame) -> str:
    cells = defuse(as_text_cells(table))
    reals = cells.select_dtypes("float").columns
    # A NaN is a result and is spelled out; a missing step or label is left blank.
    return cells.assign(**{column: cells[column].astype(object).fillna("NaN") for column in reals}).to_csv(index=False)
