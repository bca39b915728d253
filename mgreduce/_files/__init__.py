"""Files as Dask arrays, with one small reader a format."""

from mgreduce._files.description import describe
from mgreduce._files.errors import UnreadableFileError, printable
from mgreduce._files.keyword_spelling import keywords_as_flags
from mgreduce._files.labelled import Coordinate, LabelledVolume, open_labelled
from mgreduce._files.volume import open_volume

__all__ = [
    "Coordinate",
    "LabelledVolume",
    "UnreadableFileError",
    "describe",
    "keywords_as_flags",
    "open_labelled",
    "open_volume",
    "printable",
]
