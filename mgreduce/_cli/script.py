"""`mgreduce run`: runs a script as Python does, under `accelerate`."""

import argparse
import atexit
import os
import runpy
import sys
from types import ModuleType, TracebackType
from typing import Any

from mgreduce._accelerate.switch import accelerate


def run(arguments: argparse.Namespace) -> int:
    """Runs the script in this process. Python itself handles the script's errors and exit."""
    name, *script_arguments = arguments.script
    path = os.path.join(os.getcwd(), name)  # noqa: PTH109, PTH118 as Python spells __file__
    if not os.path.exists(path):  # noqa: PTH110
        print(f"mgreduce: error: there is no script {name!r}", file=sys.stderr)
        return 2
    # The acceleration is never ended, since the script's threads and exit handlers outlast it.
    report = accelerate(strict=arguments.strict)
    if arguments.report:
        atexit.register(print, report, file=sys.stderr)
    sys.argv = [name, *script_arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))  # noqa: PTH120
    try:
        _keep_as_main(runpy.run_path(path, run_name="__main__"))
    except BaseException as error:
        frames = _from_the_script_on(error.__traceback__)
        _keep_as_main(frames.tb_frame.f_globals if frames else {})
        show = sys.excepthook  # perhaps the script's own
        sys.excepthook = lambda kind, raised, _: show(kind, raised.with_traceback(frames), frames)
        raise
    return 0


def _keep_as_main(names: dict[str, Any]) -> None:
    """Keeps the script's names as `__main__`, which runpy drops but pickle still needs."""
    sys.modules["__main__"] = module = ModuleType("__main__")
    vars(module).update(names)


def _from_the_script_on(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        frames = frames.tb_next
    return frames
