"""Where an HDF5 file's links and virtual datasets lead."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mgreduce._files.errors import printable


def find_datasets(h5py: Any, file: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the datasets by every name that leads to them, and the names of broken links."""
    datasets, broken = {}, {}
    groups, seen = deque([(b"", file["/"])]), set()
    while groups:
        prefix, group = groups.popleft()
        seen.add(group.id)
        links: list[bytes] = []
        group.id.links.visit(links.append)
        # HDF5 enters each group under one name, and only through hard links.
        entered = {link.rpartition(b"/")[0] for link in links}
        for link in links:
            try:
                target = group[link]
            except KeyError:
                if group.id.links.get_info(link).type == h5py.h5l.TYPE_HARD:
                    raise
                broken[printable(prefix + link)] = "is a link to something that is missing"
                continue
            if isinstance(target, h5py.Dataset) and target.shape is not None:
                datasets[printable(prefix + link)] = target
            elif isinstance(target, h5py.Group):
                # Links can form loops, so a second name is followed only from the file's own tree.
                if link not in entered and (not prefix or target.id not in seen):
                    groups.append((prefix + link + b"/", target))
                seen.add(target.id)
    return datasets, broken


def filters_of(dataset: Any) -> tuple[int, ...]:
    properties = dataset.id.get_create_plist()
    return tuple(properties.get_filter(i)[0] for i in range(properties.get_nfilters()))


def virtual_sources_of(
    h5py: Any, dataset: Any, above: tuple[Any, ...] = ()
) -> tuple[list[Path], tuple[int, ...]]:
    """The files and filters behind a virtual dataset.

    A missing or short source is an error, because HDF5 would deliver fill values in its place.
    """
    if dataset.id in above:
        raise ValueError("it draws on itself")
    selections: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for mapping in dataset.virtual_sources():
        for file_name, name in _source_names(h5py, mapping, dataset.shape):
            selections[file_name][name].append(mapping.src_space)
    files, filters = set(), set[int]()
    for file_name, in_file in selections.items():
        path = _locate(Path(dataset.file.filename), file_name)
        files.add(path)
        with nullcontext(dataset.file) if file_name == "." else h5py.File(path, "r") as file:
            for name, spaces in in_file.items():
                if not isinstance(source := file.get(name), h5py.Dataset):
                    raise ValueError(f"it draws on '{name}' in {path}, which does not exist")
                if any(_reaches_past(h5py, space, source.shape) for space in spaces):
                    raise ValueError(f"it draws on more of '{name}' than {path} holds")
                files.add(Path(source.file.filename))
                filters.update(filters_of(source))
                if source.is_virtual:
                    more_files, more_filters = virtual_sources_of(
                        h5py, source, (*above, dataset.id)
                    )
                    files.update(more_files)
                    filters.update(more_filters)
    return sorted(files), tuple(sorted(filters))


def _source_names(h5py: Any, mapping: Any, shape: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    """The file and dataset of each block that a mapping places within a virtual dataset's shape.

    In both names, HDF5 takes %b for the block's number, and %% for a percent sign.
    """

    def filled_in(name: str, number: int) -> str:
        return re.sub("%[b%]", lambda mark: str(number) if mark[0] == "%b" else "%", name)

    names, blocks = (mapping.file_name, mapping.dset_name), 1
    if any(filled_in(name, 0) != filled_in(name, 1) for name in names):
        starts, strides, counts, _ = mapping.vspace.get_regular_hyperslab()
        axis = counts.index(h5py.h5s.UNLIMITED)
        # HDF5 makes the dataset empty if it finds no source, so the first is then asked for.
        blocks = len(range(starts[axis], shape[axis], strides[axis])) if shape[axis] else 1
    for number in range(blocks):
        yield filled_in(mapping.file_name, number), filled_in(mapping.dset_name, number)


def _reaches_past(h5py: Any, space: Any, shape: tuple[int, ...]) -> bool:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return False
    # An unlimited selection takes whatever there is.
    if space.is_regular_hyperslab() and any(
        h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab()
    ):
        return False
    _, last = space.get_select_bounds()
    return any(at >= length for at, length in zip(last, shape, strict=False))


def _locate(holder: Path, name: str) -> Path:
    if name == ".":
        return holder
    # HDF5 looks beside the file for one that has moved from its absolute path.
    beside = Path(name).name if Path(name).is_absolute() else name
    for path in (holder.parent / name, holder.parent / beside):
        if path.is_file():
            return path
    raise ValueError(f"it draws on {path}, which does not exist")
