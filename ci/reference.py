"""Writes the pages of docs/reference that the docstrings and the command's help already say.

Run it after changing a public docstring, a signature or a flag.
"""

import argparse
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mgreduce
from mgreduce._accelerate.report import Report
from mgreduce._api.keyword_help import HEADING, KEYWORDS
from mgreduce._api.table import PAIR_STATISTICS, STATISTICS
from mgreduce._cli.flags import build_parser
from mgreduce._files.description import FileDescription, VariableDescription
from mgreduce._xarray.accessor import Accessor, ArrayAccessor
from mgreduce._xarray.groups import Grouped
from mgreduce._xarray.reducing import Statistics
from mgreduce._xarray.scans import Rolled
from mgreduce._xarray.weighted import Weighted
from mgreduce._xarray.windows import Coarsened

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Written by ci/reference.py, from docstrings and the command's help. Edit those. -->"
# Users get these from functions and methods, and never make them.
RESULT_CLASSES = (Report, FileDescription, VariableDescription)
ACCESSOR_CLASSES = (Accessor, ArrayAccessor, Grouped, Rolled, Coarsened, Weighted)


def documented(name: str, thing: Any) -> dict[str, Any]:
    """A function or a class, and the public methods that a class defines, by name."""
    members = vars(thing) if inspect.isclass(thing) else {}
    if thing is Accessor:
        members = {**vars(Statistics), **members}
    methods = [key for key in members if key[0] != "_" and inspect.isroutine(getattr(thing, key))]
    return {name: thing} | {f"{name}.{key}": getattr(thing, key) for key in methods}


def functions() -> dict[str, Any]:
    statistics = [*STATISTICS, *PAIR_STATISTICS]
    names = statistics + sorted(set(mgreduce.__all__) - set(statistics), key=str.lower)
    things = {name: getattr(mgreduce, name) for name in names}
    things |= {kind.__name__: kind for kind in RESULT_CLASSES}
    return {k: v for name, thing in things.items() for k, v in documented(name, thing).items()}


def accessor() -> dict[str, Any]:
    return {k: v for kind in ACCESSOR_CLASSES for k, v in documented(kind.__name__, kind).items()}


def call_of(name: str, thing: Any) -> str:
    signature = inspect.signature(thing)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    if "." in name and not inspect.ismethod(thing):
        del parameters[0]  # self
    bare = signature.replace(parameters=parameters, return_annotation=signature.empty)
    return f"{name.rpartition('.')[2]}{bare}"


def as_markdown(paragraph: str) -> str:
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    if not (section := re.fullmatch(r"(\w+)\n-+\n(.*)", paragraph, re.DOTALL)):
        return paragraph
    title, body = section.groups()
    body = re.sub(r"^(\S.*)\n {4}", r"- `\1`: ", body, flags=re.MULTILINE)
    return f"**{title}**\n\n{body}"


def entries(things: dict[str, Any]) -> Iterator[str]:
    yield " · ".join(f"[`{name}`](#{name.lower()})" for name in things if "." not in name)
    for name, thing in things.items():
        yield f"{'###' if '.' in name else '##'} `{name}`"
        if thing not in RESULT_CLASSES + ACCESSOR_CLASSES:
            yield f"`{call_of(name, thing)}`"
        text = inspect.getdoc(thing).replace("``", "`")
        if name in STATISTICS | PAIR_STATISTICS:
            text = text.partition(HEADING)[0]  # The table of keywords says it once for all.
        yield from map(as_markdown, text.split("\n\n"))


def table(header: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in [header, ("---", "---"), *rows])


def flag_row(parser: argparse.ArgumentParser, action: argparse.Action) -> tuple[str, str]:
    choices = action.choices and "{" + ",".join(action.choices) + "}"
    value = "" if action.nargs == 0 else action.metavar or choices or action.dest.upper()
    usage = f"{', '.join(action.option_strings)} {value}".strip()
    return f"`{usage}`", (action.help or "") % {**vars(action), "prog": parser.prog}


def commands(parser: argparse.ArgumentParser, name: str, summary: str = "") -> Iterator[str]:
    yield f"## `{name}`"
    yield parser.description or f"{summary[0].upper()}{summary[1:]}."
    unlisted = argparse._HelpAction | argparse._SubParsersAction
    for number, group in enumerate(parser._action_groups):
        rows = [flag_row(parser, a) for a in group._group_actions if not isinstance(a, unlisted)]
        if rows:
            title = ["Argument", "Flag", group.title[0].upper() + group.title[1:]][min(number, 2)]
            yield group.description or ""
            yield table((title, "Meaning"), rows)
    yield parser.epilog or ""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for choice in action._choices_actions:
                yield from commands(
                    action.choices[choice.dest], f"{name} {choice.dest}", choice.help
                )


def pages() -> dict[str, str]:
    keywords = [(f"`{keyword}`", meaning) for keyword, meaning in KEYWORDS.items()]
    index, *described = entries(functions())
    parts = {
        "functions.md": [
            "# Functions",
            "The examples assume `import mgreduce, numpy as np, dask.array as da`. "
            "[Inputs and results](arrays.md) has the rules that all functions share.",
            index,
            "## Keywords",
            "These mean the same in every function that has them, unless it says otherwise.",
            table(("Keyword", "Meaning"), keywords),
            *described,
        ],
        "accessor.md": [
            "# The xarray accessor",
            "The examples assume `import mgreduce.xarray, numpy as np, xarray as xr`. "
            "Another page lists the [differences from xarray](xarray.md).",
            *entries(accessor()),
        ],
        "flags.md": [
            "# Commands and flags",
            "[The command](command.md) describes the outputs, and the rules that span flags.",
            *commands(build_parser(), "mgreduce"),
        ],
    }
    return {
        name: "\n\n".join(filter(None, [NOTICE, *texts])) + "\n" for name, texts in parts.items()
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text, "utf-8")
