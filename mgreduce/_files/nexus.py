"""NeXus, the convention by which an HDF5 file marks its main array and that array's axes."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mgreduce._files import cf


class Marks(NamedTuple):
    default: str | None
    # By the dataset's name, for the signals and for the datasets that are their axes.
    axes: dict[str, tuple[str | None, ...]]


def read_marks(file: Any, datasets: Mapping[str, Any]) -> Marks:
    signals: dict[str, str] = {}
    axes: dict[str, tuple[str | None, ...]] = {}
    for folder in dict.fromkeys(name.rpartition("/")[0] for name in datasets):
        group = file.get(folder or "/")
        if group is None or cf.text(group.attrs.get("NX_class")) != "NXdata":
            continue
        prefix = folder and f"{folder}/"
        members = {name: datasets[prefix + name] for name in group if prefix + name in datasets}
        older = (name for name, dataset in members.items() if _is_marked_signal(dataset))
        if not (signal := cf.text(group.attrs.get("signal")) or next(older, None)):
            continue
        signals[folder] = prefix + signal
        if signal in members:
            names = _axis_names(group.attrs.get("axes", members[signal].attrs.get("axes", ())))
            if len(names) == members[signal].ndim:
                axes[prefix + signal] = names
                axes |= {prefix + n: (n,) for n in members if n in names and members[n].ndim == 1}
    chosen = _end_of_defaults(file)
    below = {name for folder, name in signals.items() if f"{folder}/".startswith(chosen)}
    return Marks(signals.get(chosen[:-1]) or (below.pop() if len(below) == 1 else None), axes)


def _is_marked_signal(dataset: Any) -> bool:
    mark = dataset.attrs.get("signal")
    return cf.text(mark) == "1" or np.ravel(mark).tolist() == [1]


def _axis_names(attribute: Any) -> tuple[str | None, ...]:
    """A list, or in older files one text with colons or commas. A dot stands for no name."""
    names = [
        n.strip() for item in np.ravel(attribute) for n in re.split("[:,]", cf.text(item) or "")
    ]
    return tuple(None if name in ("", ".") else name for name in names)


def _end_of_defaults(file: Any) -> str:
    """The path, with a final slash, of the group that the `default` attributes lead to."""
    group, path, seen = file["/"], "", set()
    while group.id not in seen and (name := cf.text(group.attrs.get("default"))):
        seen.add(group.id)
        if not hasattr(group := group.get(name), "keys"):
            break
        path = ("" if name.startswith("/") else path) + f"{name.strip('/')}/"
    return path
