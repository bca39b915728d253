"""Results as files, written block by block, with one small writer a format."""

from mgreduce._files.writers.errors import OutputError
from mgreduce._files.writers.formats import open_output, rehearse
from mgreduce._files.writers.json import json_to_stream
from mgreduce._files.writers.layout import (
    Attributes,
    Blocks,
    Box,
    OutputAxis,
    OutputLayout,
    OutputVariable,
    Put,
)
from mgreduce._files.writers.png import PictureStyle
from mgreduce._files.writers.signals import uninterrupted

__all__ = [
    "Attributes",
    "Blocks",
    "Box",
    "OutputAxis",
    "OutputError",
    "OutputLayout",
    "OutputVariable",
    "PictureStyle",
    "Put",
    "json_to_stream",
    "open_output",
    "rehearse",
    "uninterrupted",
]
