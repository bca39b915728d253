"""Zarr 2 and 3: in a folder, in a zip, or at a remote address."""
