"""Runs the code in a page of the manual, as a reader would, and compares what it prints.

A `pycon` block is a Python session, and a `console` block a shell's. A `python` block is run too,
unless its first line names a file, which it is then saved as. `py` and `sh` blocks are fragments.
"""

import doctest
import re
import shlex
import subprocess
import sys
from pathlib import Path

import command_line

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def blocks(text):
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def shell(line):
    words = []
    for word in shlex.split(line):
        is_pattern = "*" in word and f"'{word}'" not in line
        words += sorted(map(str, Path().glob(word))) if is_pattern else [word]
    program, *arguments = words
    if program == "mgreduce" and arguments[0] != "run":  # which spares a process's imports
        status, out, err = command_line.run(*arguments)
    else:
        start = {"python": [sys.executable], "mgreduce": [sys.executable, "-m", "mgreduce"]}
        finished = subprocess.run(start[program] + arguments, capture_output=True, text=True)
        status, out, err = finished.returncode, finished.stdout, finished.stderr
    assert status == 0, err
    # Dask's workers log to stderr.
    print(out if program == "python" else out + err, end="")


def as_session(kind, code):
    if kind == "python" and (file := re.match(r"# (\w+\.py)\n", code)):
        return f">>> _ = open_here({file[1]!r}).write_text({code!r}, 'utf-8')\n"
    if kind == "python":
        return f">>> exec({code!r})\n"
    if kind == "console":
        code = re.sub(r"^\$ (.*)", lambda line: f">>> shell({line[1]!r})", code, flags=re.MULTILINE)
    return re.sub(r"\n+", "\n", code) if kind in ("pycon", "console") else ""


def run_examples(text, names, flags=0):
    """Returns the names that the examples leave behind."""
    test = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
    report = []
    failed, tried = doctest.DocTestRunner(verbose=False, optionflags=flags).run(
        test, out=report.append, clear_globs=False
    )
    assert tried, "there is no example"
    assert not failed, "".join(report)
    return test.globs


def run_page(text):
    session = "\n".join(as_session(kind, code) for kind, code in blocks(text))
    return run_examples(session, {"shell": shell, "open_here": Path}, FLAGS)
