"""Markdown, printed a line at a time so that an interrupted run still shows its figures."""

from collections.abc import Iterable, Sequence


def print_heading(title: str) -> None:
    print(f"\n## {title}", flush=True)


def print_header(columns: Sequence[str]) -> None:
    print()
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Iterable[str]) -> None:
    print("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |", flush=True)


def print_list(lines: Iterable[str]) -> None:
    print("".join(f"\n- {line}" for line in lines), flush=True)


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f}"


def gigabytes_per_second(bandwidth: float) -> str:
    return f"{bandwidth / 1e9:,.2f}"


def describe_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def describe_axes(axes: tuple[int, ...] | None) -> str:
    if axes is None:
        return "all axes"
    return f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"


def percent(share: float) -> str:
    return f"{share:.1%}" if abs(share) >= 0.01 else f"{share:.2%}"
