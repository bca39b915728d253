"""Markdown tables and lists, and the text in their cells."""

from collections.abc import Iterable, Mapping, Sequence


class Table:
    """Prints each row at once, so that an interrupted run still shows its figures."""

    def __init__(self, title: str) -> None:
        print(f"\n## {title}", flush=True)
        self._has_header = False

    def add(self, cells: Mapping[str, str]) -> None:
        """Prints a row, given by column. The first row's columns make the header."""
        if not self._has_header:
            print(f"\n{_markdown_row(cells)}\n{_markdown_row(['---'] * len(cells))}")
        self._has_header = True
        print(_markdown_row(cells.values()), flush=True)


def _markdown_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def print_list(lines: Iterable[str]) -> None:
    if text := "".join(f"\n- {line}" for line in lines):
        print(text, flush=True)


def number(value: float | None, unit: float = 1, digits: int = 1) -> str:
    """`value` as a multiple of `unit`, or an empty cell for None."""
    return "" if value is None else f"{value / unit:,.{digits}f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.{1 if abs(share) >= 0.01 else 2}%}"


def describe_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def describe_axes(axes: tuple[int, ...] | None) -> str:
    if axes is None:
        return "all axes"
    return f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"


def describe_rivals(names: Sequence[str]) -> str:
    return "the fastest of " * (len(names) > 1) + ", ".join(names)
