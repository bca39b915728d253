"""NeXus, the convention by which an HDF5 file marks its main array.

Its `axes` are not read: they would rename the columns and dimensions that released commands write.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mgreduce._files.formats import cf


def default_signal(file: Any, datasets: Mapping[str, Any]) -> str | None:
    signals: dict[str, str] = {}
    for folder in dict.fromkeys(name.rpartition("/")[0] for name in datasets):
        group = file.get(folder or "/")
        if group is None or cf.text(group.attrs.get("NX_class")) != "NXdata":
            continue
        prefix = folder and f"{folder}/"
        members = {name: datasets[prefix + name] for name in group if prefix + name in datasets}
        marked = (name for name, dataset in members.items() if _is_marked_signal(dataset))
        if signal := cf.text(group.attrs.get("signal")) or next(marked, None):
            signals[folder] = prefix + signal
    chosen = _end_of_defaults(file)
    below = {name for folder, name in signals.items() if f"{folder}/".startswith(chosen)}
    return signals.get(chosen[:-1]) or (below.pop() if len(below) == 1 else None)


def _is_marked_signal(dataset: Any) -> bool:
    mark = dataset.attrs.get("signal")
    return cf.text(mark) == "1" or np.ravel(mark).tolist() == [1]


def _end_of_defaults(file: Any) -> str:
    """The path, with a final slash, of the group that the `default` attributes lead to."""
    group, path, seen = file["/"], "", set()
    while group.id not in seen and (name := cf.text(group.attrs.get("default"))):
        seen.add(group.id)
        if not hasattr(group := group.get(name), "keys"):
            break
        path = ("" if name.startswith("/") else path) + f"{name.strip('/')}/"
    return path
