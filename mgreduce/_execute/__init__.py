"""Runs a plan: in this process, straight on the workers, or as a Dask graph."""
