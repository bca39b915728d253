"""Where and when reductions run: at once, or as a Dask graph on a cluster."""
