"""Holds all code that depends on the private parts of Dask, distributed and dask-array."""
