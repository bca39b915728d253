"""Array reductions at memory speed, on one GPU, many, or none."""

import typing as _typing

if _typing.TYPE_CHECKING:
    from mgreduce._public import *  # noqa: F403

__version__ = "0.1.0"
__all__ = [  # noqa: F405
    "all",
    "any",
    "argmax",
    "argmin",
    "average",
    "bincount",
    "coarsen",
    "compute",
    "corr",
    "count",
    "count_nonzero",
    "cov",
    "describe",
    "distribute",
    "explain",
    "histogram",
    "kurtosis",
    "lazy",
    "local_cluster",
    "max",
    "mean",
    "median",
    "min",
    "nanargmax",
    "nanargmin",
    "nancorr",
    "nancov",
    "nankurtosis",
    "nanmax",
    "nanmean",
    "nanmedian",
    "nanmin",
    "nanpercentile",
    "nanprod",
    "nanquantile",
    "nanrms",
    "nanskew",
    "nanstd",
    "nansum",
    "nanvar",
    "open_volume",
    "percentile",
    "prod",
    "ptp",
    "quantile",
    "rms",
    "skew",
    "stats",
    "stats_by",
    "std",
    "sum",
    "sum_fields",
    "sum_many",
    "sum_packed",
    "to_host",
    "var",
]


# Importing Dask takes a second, which the command must be able to get ahead of.
# A type checker that saw this function would accept any name.
if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any:
        if name not in __all__:
            raise AttributeError(f"module 'mgreduce' has no attribute {name!r}")
        from mgreduce import _public

        globals()[name] = getattr(_public, name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
