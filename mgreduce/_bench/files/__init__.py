"""`mgreduce bench files`: statistics of stored volumes, beside dask.array, and their memory."""
