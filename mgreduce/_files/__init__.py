"""Files as Dask arrays, with one small reader a format."""

from mgreduce._files.volume import open_volume

__all__ = ["open_volume"]
