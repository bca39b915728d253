"""`accelerate`: runs unchanged Dask and xarray code on mgreduce."""
