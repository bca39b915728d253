"""What each keyword means, for the docstrings and the reference."""

from textwrap import fill, indent

from mgreduce._statistics.table import Statistic

SHARED = {
    "axis": "An axis, a tuple of them, or None for all.",
    "keepdims": "Keeps the reduced axes, with length 1.",
    "split_every": "How many partials a task merges, at least 2. A dict gives a factor an axis.",
    "out": "An array to fill and return. It is a Dask array if the input is one.",
    "where": "Booleans that broadcast to the input. Only elements where they are true count.",
    "device": '"auto" reduces GPU data where it lies, and host data on the GPU of a dask-cuda '
    'worker or else on the CPU. "gpu" and "cpu" force the choice.',
    "reproducible": "Gives the same bits for any chunking, order, cluster or device.",
}
SPECIFIC = {
    "dtype": "The result's dtype. Floats are accumulated wider than it, and rounded once.",
    "initial": "A value that joins every slice. A minimum or maximum needs it beside `where`.",
    "min_count": "A slice with fewer values that count gives NaN. Where that can happen, an "
    "integer result becomes float64.",
    "weights": "With fewer dimensions than the input they line up with `axis`. Otherwise they "
    "broadcast.",
    "returned": "Also returns the sum of the weights.",
    "ddof": "The divisor is the count, or the sum of the weights, minus this.",
    "correction": "Another name for `ddof`.",
    "mean": "The centre to measure deviations from, shaped as with `keepdims`.",
    "fill_value": "The index for a slice that is all NaN, in place of an error.",
}


def docstring(statistic: Statistic) -> str:
    meanings = SHARED | {name: SPECIFIC[name] for name in statistic.keywords}

    return "\n".join(
        [
            f"{statistic.summary}, over the given axes.",
            "",
            "A Dask array gives a lazy Dask array. Any other is reduced at once.",
            "",
            "Parameters",
            "----------",
            *(f"{name}\n{indent(fill(text, 84), ' ' * 4)}" for name, text in meanings.items()),
        ]
    )
