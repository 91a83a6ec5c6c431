"""The columns of a Run's table, which are the same whatever analysis filled it. See docs/measures.md.

With x as the reference and y as the candidate, `sqnr_db` is 10 log10(Σx² / Σ(x - y)²) over the finite x. In a cast, a
value that overflows counts there as clipped. `bits` is `sqnr_db` / 6.02, between 0 and the reference's precision. `std`
is that of the population. If any value is `mismatched`, the error's columns are NaN.
"""

import pyarrow as pa

TEXT, INTEGER, REAL, INTEGERS = pa.string(), pa.int64(), pa.float64(), pa.list_(pa.int64())
COLUMNS = {
    # Which tensor or op a row is about.
    **dict.fromkeys(("step", "position", "rank"), INTEGER),
    **dict.fromkeys(("name", "module", "op", "op_type", "role", "format", "verdict"), TEXT),
    **dict.fromkeys(("dtype", "reference", "recipe", "line"), TEXT),
    **dict.fromkeys(("layer_class", "parameter"), TEXT),
    "shape": INTEGERS,
    # Its values.
    **dict.fromkeys(("count", "nan", "inf", "zeros"), INTEGER),
    **dict.fromkeys(("min", "max", "mean", "std", "peak"), REAL),
    # Its error.
    **dict.fromkeys(("overflow", "underflow", "mismatched"), INTEGER),
    **dict.fromkeys(("sqnr_db", "expected_db", "max_abs_error", "max_rel_error", "max_ulp_error", "cosine"), REAL),
    **dict.fromkeys(("bits", "bits_lost", "excess_bits", "headroom_bits"), REAL),
    # Of a trace.
    **dict.fromkeys(("bits_in", "bits_dropped", "share", "weights_share", "inputs_share"), REAL),
    "share_basis": TEXT,
    # Of training.
    **dict.fromkeys(("lost_updates", "lost_moments"), REAL),
    # Of the trackers.
    "seconds": REAL,
    "metadata": TEXT,
    # Of a stored tensor.
    **dict.fromkeys(("bytes_before", "bytes_after"), INTEGER),
    **dict.fromkeys(("is_mask", "exempt"), pa.bool_()),
    **dict.fromkeys(("harm", "outlier_ratio"), REAL),
    "outlier_channel": TEXT,
    "first_exponent": INTEGER,
    "exponents": INTEGERS,
}
SCHEMA = pa.schema(COLUMNS)
