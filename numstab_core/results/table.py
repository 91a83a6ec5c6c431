"""Makes a Run's table from rows or from Arrow, and picks rows from it."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow as pa

from numstab_core.results.schema import COLUMNS, INTEGER, INTEGERS, SCHEMA, TEXT

_ROWS_AT_ONCE = 4096
# What a column holds where an analysis has nothing to put in it. Reals hold NaN, and `step` is missing.
_BLANKS = {TEXT: "", INTEGER: 0, pa.bool_(): False, INTEGERS: []}
# Lists stay in Arrow's memory: an object for each would take longer than all the rest of a large file.
_PANDAS_TYPES = {INTEGERS: pd.ArrowDtype(INTEGERS)}


def with_all_columns(table: pa.Table) -> pa.Table:
    """Give a table exactly the columns of SCHEMA. Those that it lacked are null."""
    names = set(table.column_names)
    columns = [
        table[field.name].cast(field.type) if field.name in names else pa.nulls(len(table), field.type)
        for field in SCHEMA
    ]
    return pa.table(columns, SCHEMA.names)


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """Make a frame with exactly the columns of SCHEMA, from a table that may lack some."""
    columns = {}
    for field, column in zip(SCHEMA, with_all_columns(table).columns, strict=True):
        needs_blanks = column.null_count and field.name != "step" and field.type in _BLANKS
        columns[field.name] = column.fill_null(pa.scalar(_BLANKS[field.type], field.type)) if needs_blanks else column
    frame: pd.DataFrame = pa.table(columns).to_pandas(
        use_threads=False, split_blocks=True, types_mapper=_PANDAS_TYPES.get
    )
    frame["step"] = frame["step"].astype("Int64")
    return frame


def _pack(rows: list[dict[str, Any]]) -> pa.RecordBatch:
    """Pack rows into a batch with the columns of SCHEMA.

    An unknown key raises, since Arrow would drop it, and the column that was meant would read as 0.
    """
    unknown = set().union(*rows) - COLUMNS.keys()
    if unknown:
        raise KeyError(f"{min(unknown)!r} is not a column of a Run's table")
    return pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct(SCHEMA)))


def pack_table(rows: Iterable[dict[str, Any]]) -> pa.Table:
    """Pack rows into a table as they come, since a row takes ten times the memory as a dict."""
    remaining = iter(rows)
    batches = []
    while True:
        chunk = list(islice(remaining, _ROWS_AT_ONCE))
        if not chunk:
            break
        batches.append(_pack(chunk))
    return pa.Table.from_batches(batches, SCHEMA).combine_chunks()


def from_rows(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Make a Run's table from dicts, each of which has some of its columns."""
    return from_arrow(pack_table(rows))


def to_arrow(table: pd.DataFrame) -> pa.Table:
    return pa.Table.from_pandas(table, SCHEMA, preserve_index=False).replace_schema_metadata()


def values_in(table: pd.DataFrame) -> int:
    """Count the values that a table's rows are about. A tensor has a row in each format, and counts once."""
    is_repeat = table.duplicated(["step", "rank", "position", "name", "seconds"]).to_numpy()
    return int(table["count"].to_numpy()[~is_repeat].sum())


def has_steps(table: pd.DataFrame) -> bool:
    return table["step"].nunique() > 1


def at_step(table: pd.DataFrame, step: int | None = None) -> pd.DataFrame:
    """Return the rows of one step, by default the last, or all rows if the table has no steps."""
    if not has_steps(table):
        return table
    return table[table["step"] == (table["step"].max() if step is None else step)]
