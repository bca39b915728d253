"""`mgreduce bench dask`: lazy calls beside dask.array, on the same cluster and chunks."""
