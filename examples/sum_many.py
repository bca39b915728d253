"""Sum several arrays of one shape. CuPy arrays share one launch."""

import numpy as np

import mgreduce

arrays = [np.full(1000, value) for value in (1, 2, 3)]
print(*mgreduce.sum_many(arrays))
