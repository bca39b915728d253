"""What the statistics' arguments mean. Each docstring gets the entries of its own signature."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

KEYWORDS = {
    "a": "A NumPy, CuPy or Dask array, or an expression from `lazy`. Dask gives a lazy result.",
    "b": "The second array. The two broadcast, and `axis`, `where` and `weights` refer to their "
    "joint shape. A pair counts only if neither value is masked.",
    "axis": "An axis, a tuple of axes, or None for all.",
    "dtype": "The result's dtype. Floats are accumulated in a wider one, and rounded once.",
    "keepdims": "Keep the reduced axes, with length 1.",
    "split_every": "How many partial results one task merges: at least 2, or a dict with a factor "
    "for each axis. The default runs from 32 for small results to 2 for large ones.",
    "out": "An array to fill and return. It is a Dask array if the input is one.",
    "where": "Booleans that broadcast to the input. Only elements where they are true count.",
    "weights": "Weights that broadcast to the input. With fewer dimensions than it has, they line "
    "up with `axis`. Only a sum or a mean takes negative ones.",
    "initial": "A value that joins every slice, with no weight. A minimum or a maximum needs it if "
    "`where` is given.",
    "min_count": "A slice in which fewer values count gives NaN, whatever they weigh. Where that "
    "can happen, an integer result becomes float64.",
    "returned": "Return a pair: the mean and the sum of the weights.",
    "ddof": "The divisor is the count, or the sum of the weights, minus this.",
    "correction": "Another name for `ddof`.",
    "mean": "The centre from which deviations are measured, shaped as with `keepdims`.",
    "bias": "False corrects for the size of the sample, which is the count or the sum of the "
    "weights, if that exceeds 2 for a skewness and 3 for a kurtosis.",
    "fisher": "Subtract 3, so that a normal distribution has a kurtosis of 0.",
    "fill_value": "The index for a slice that is all NaN, which is otherwise an error.",
    "device": '"auto" reduces GPU data where it lies, and host data on the GPU of a dask-cuda '
    'worker or else on the CPU. "gpu" and "cpu" force the choice.',
    "reproducible": "Give the same bits for any chunking, order, cluster or device.",
}
HEADING = "\n\nParameters\n----------\n"


def documented(function: Callable[..., Any]) -> str:
    """The function's docstring, and an entry for each of its parameters."""
    entries = (_ENTRIES[name] for name in inspect.signature(function).parameters)
    return inspect.cleandoc(function.__doc__ or "") + HEADING + "\n".join(entries)


_ENTRIES = {
    name: f"{name}\n{textwrap.indent(textwrap.fill(text, 84), '    ')}"
    for name, text in KEYWORDS.items()
}
