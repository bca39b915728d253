"""Starts the `mgreduce` command, quickly."""

import gc
import importlib
import sys

# dask.array imports these if it can, which doubles its time. A file's chunks need neither.
_UNNEEDED_FOR_FILES = ("cupy", "cupyx", "scipy")


def main() -> int:
    gc.disable()  # imports make many objects and no garbage
    if sys.argv[1:2] in (["reduce"], ["info"]) and not {"-h", "--help"} & {*sys.argv}:
        _import_without("dask.array", _UNNEEDED_FOR_FILES)
    if sys.argv[1:2] == ["run"] and not {"-h", "--help"} & {*sys.argv[2:3]}:
        importlib.import_module("mgreduce._cli.script")
    from mgreduce import _cli

    gc.freeze()  # so that later collections skip the imports' objects too
    gc.enable()
    return _cli.main()


def _import_without(module: str, others: tuple[str, ...]) -> None:
    hidden = [name for name in others if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        importlib.import_module(module)
    finally:
        for name in hidden:
            del sys.modules[name]


if __name__ == "__main__":
    sys.exit(main())
