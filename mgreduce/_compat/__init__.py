"""All that touches what Dask and distributed don't make public."""
