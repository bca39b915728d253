"""Array reductions at memory speed, on one GPU, many, or none."""

import typing as _typing

from mgreduce._core.version import __version__ as __version__

if _typing.TYPE_CHECKING:
    from mgreduce._public import *  # noqa: F403


# Importing Dask takes a second, which the command must be able to get ahead of. So the public
# names and `__all__` are fetched on first use. A type checker that saw this would accept any name.
if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any:
        if name == "__all__" or not name.startswith("_"):
            from mgreduce import _public

            public = {key: value for key, value in vars(_public).items() if key[0] != "_"}
            globals().update(public, __all__=[*public])
        if name not in globals():
            raise AttributeError(f"module 'mgreduce' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        __getattr__("__all__")
        return list(globals())
