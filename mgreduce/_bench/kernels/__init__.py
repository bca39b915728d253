"""`mgreduce bench kernels`: eager calls beside the memory floor and other libraries."""
