"""What decides the subscripts, chunks and dtypes of Dask's `einsum`, `coarsen` and `nanmedian`."""

from dask.array import reductions
from dask.array.einsumfuncs import parse_einsum_input as parse_einsum_input
from dask.array.routines import aligned_coarsen_chunks as aligned_coarsen_chunks

DASK_USES_NUMBAGG = getattr(reductions, "numbagg", None) is not None
