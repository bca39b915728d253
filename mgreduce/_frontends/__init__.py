"""Turn what users write, with `lazy` or on Dask arrays, into the stages of a plan."""
