"""The .npz file of a `Running`, which must load for good. See docs/reference/running-file.md.

A file says what each of its accumulators holds, and loading finds them by that. So if a recipe or
an accumulator changes, `_partial_of` notices, and is the place to convert the old states.
"""

import json
import os
import shutil
from contextlib import suppress
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from mgreduce._accumulators.binned import ComplexBinnedSum
from mgreduce._accumulators.extremum import ArgExtremum, Extremum
from mgreduce._api.running_requests import Meaning, Operand, Settings, Stream, for_results, meanings
from mgreduce._api.scalar_keywords import options_of
from mgreduce._backends.cpu import records_of
from mgreduce._core.twins import Accumulator

_FORMAT, _VERSION = "mgreduce.Running", 1
_KEYWORDS = "ddof", "min_count", "fill_value", "bias", "fisher", "reproducible"


class Saved(NamedTuple):
    settings: Settings
    stream: Stream | None = None  # None before the first update
    length: int = 0
    partial: np.ndarray | None = None


def write(path: Path, saved: Saved) -> None:
    (names, axis, keepdims, options), stream, length, partial = saved
    keywords = {keyword: getattr(options, keyword) for keyword in _KEYWORDS}
    keywords["dtype"] = None if options.dtype is None else options.dtype.name
    header: dict[str, Any] = {"format": _FORMAT, "version": _VERSION, "names": names, "axis": axis}
    header |= {"keepdims": keepdims, "keywords": keywords, "stream": None, "accumulators": {}}
    arrays: dict[str, Any] = {}
    if stream and partial is not None:
        header["stream"] = {"shape": stream.shape, "axes": stream.axes, "length": length}
        for role, operand in ("values", stream.values), ("weights", stream.weights):
            described = operand and {"dtype": operand.dtype.name, "masked": operand.is_masked}
            header["stream"][role] = described
        states = _states_in(partial, saved.settings, stream)
        for number, (meaning, state) in enumerate(states):
            header["accumulators"][f"state{number}"] = meaning._asdict()
            arrays[f"state{number}"] = state
    _write_whole(path, {"header": np.array(json.dumps(header).encode()), **arrays})


def _write_whole(path: Path, arrays: dict[str, Any]) -> None:
    """The path holds its old file or the whole new one, even after a crash."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a regular file. Save to another path.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to save {path.name} in")
    # The draft lies beside the target, because a rename cannot cross file systems.
    with TemporaryDirectory(prefix=".mgreduce-partial-", dir=path.parent) as folder:
        with (draft := Path(folder, path.name)).open("wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):  # There may be no old file, and some file systems have no modes.
            shutil.copymode(path, draft)
        draft.replace(path)


def read(path: Path) -> Saved:
    with path.open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(_member(archive, "header").item()) if "header" in archive else {}
            is_ours = header.get("format") == _FORMAT
            if is_ours and header["version"] == _VERSION:
                saved = _described_by(header)
                states = {}
                for member, fields in header["accumulators"].items():
                    meaning = Meaning(**fields | {"only_if": tuple(fields["only_if"])})
                    states[meaning] = _member(archive, member)
        except MemoryError:
            raise
        except Exception as error:  # zipfile, NumPy and json have a dozen kinds between them
            raise ValueError(
                f"{path} is truncated or damaged, or Running.save didn't write it ({error!r})"
            ) from error
    if not is_ours:
        raise ValueError(f"{path} is an archive that Running.save didn't write")
    if header["version"] != _VERSION:
        raise ValueError(
            f"{path} has version {header['version']} of the format, and this mgreduce reads "
            f"version {_VERSION}. Upgrade mgreduce."
        )
    if saved.stream is None:
        return saved
    return saved._replace(partial=_partial_of(states, saved.settings, saved.stream, path))


def _member(archive: Any, name: str) -> np.ndarray:
    """Reads one array. NumPy allocates it first, so a damaged shape looks like a lack of memory."""
    try:
        return archive[name]
    except MemoryError:
        with archive.zip.open(entry := archive.zip.getinfo(f"{name}.npy")) as file:
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if prod(shape) * dtype.itemsize > entry.file_size:
            raise ValueError(f"{name} is too short for its shape {shape}") from None
        raise


def _described_by(header: dict[str, Any]) -> Saved:
    axis = None if header["axis"] is None else tuple(header["axis"])
    options = options_of(**header["keywords"])
    settings = Settings(tuple(header["names"]), axis, header["keepdims"], options)
    if (described := header["stream"]) is None:
        return Saved(settings)
    values, weights = (
        operand and Operand(np.dtype(operand["dtype"]), operand["masked"])
        for operand in (described["values"], described["weights"])
    )
    stream = Stream(tuple(described["shape"]), tuple(described["axes"]), values, weights)
    for count in described["length"], *stream.axes, *filter(None, stream.shape):
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"{count!r} can't be a length or an axis")
    for_results(settings, stream)  # This raises if no array could have that shape and those axes.
    return Saved(settings, stream, described["length"])


def _partial_of(
    states: dict[Meaning, np.ndarray], settings: Settings, stream: Stream, path: Path
) -> np.ndarray:
    shape = tuple([n or 0 for axis, n in enumerate(stream.shape) if axis not in stream.axes])
    words = for_results(settings, stream).request.state_words
    # The states are checked before the partial is allocated, since the header may be damaged.
    for meaning, sample in _states_in(np.zeros((1, words), np.uint64), settings, stream):
        state = states.get(meaning, np.empty(0))
        if state.shape != shape or state.dtype.newbyteorder("=") != sample.dtype:
            raise ValueError(
                f"{path} lacks a state that its statistics need: {meaning.accumulator} of "
                f"{meaning.of}, with shape {shape} and fields {sample.dtype}. It was "
                "changed, or a later mgreduce wrote it."
            )
    partial = np.zeros((*shape, words), np.uint64)
    for meaning, target in _states_in(partial, settings, stream):
        target[...] = states[meaning]
    return partial


def _states_in(
    partial: np.ndarray, settings: Settings, stream: Stream
) -> list[tuple[Meaning, np.ndarray]]:
    """A view of the partial for each accumulator, as records with the file's field names."""
    request = for_results(settings, stream).request
    records = records_of(request, partial)
    parts = zip(meanings(settings, stream), request.terms, request.state.names or (), strict=True)
    return [
        (meaning, records[name].view(_named(term.accumulator))) for meaning, term, name in parts
    ]


def _named(accumulator: Accumulator) -> np.dtype:
    """An accumulator's state, with names for the fields that have only numbers."""
    state = accumulator.state
    if isinstance(accumulator, Extremum | ArgExtremum):
        names = ["real_key", "imag_key"] if accumulator.dtype.kind == "c" else ["key"]
        names += ["inverted_index"] * accumulator.needs_index
    elif isinstance(accumulator, ComplexBinnedSum):
        fields = accumulator.part.state.names or ()
        names = [f"{part}_{field}" for part in ("real", "imag") for field in fields]
    else:
        return state
    return np.dtype([(name, state[number]) for number, name in enumerate(names)])
