"""What `stats` can sort by. It stands apart so that `--help` need not import NumPy."""

SORT_COLUMNS = (
    *("name", "from", "parameters", "bytes", "elements"),
    *("min", "max", "max_abs", "mean", "std", "zeros", "nan", "inf"),
    *("overflow", "underflow", "subnormal", "inexact"),
    *("max_abs_error", "relative_error", "spread_error"),
)
