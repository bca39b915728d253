"""NumPy's vocabulary of statistics, as records over accumulators."""
