"""Results as files, written block by block, with one small writer a format."""

from mgreduce._files.writers.errors import OutputError
from mgreduce._files.writers.formats import SUFFIXES, open_output
from mgreduce._files.writers.json import json_to_stream
from mgreduce._files.writers.layout import (
    Blocks,
    Box,
    OutputAxis,
    OutputLayout,
    OutputVariable,
    Put,
)
from mgreduce._files.writers.signals import uninterrupted

__all__ = [
    "SUFFIXES",
    "Blocks",
    "Box",
    "OutputAxis",
    "OutputError",
    "OutputLayout",
    "OutputVariable",
    "Put",
    "json_to_stream",
    "open_output",
    "uninterrupted",
]
