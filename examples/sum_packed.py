"""Sum symmetric 8×8 matrices that are stored as their 36 upper-triangle values."""

import numpy as np

import mgreduce

rows, columns = np.triu_indices(8)
mapping = np.empty((8, 8), int)
mapping[rows, columns] = mapping[columns, rows] = np.arange(36)

tiles = np.ones((100, 64, 36), "f4") * np.arange(36, dtype="f4")
matrices = mgreduce.sum_packed(tiles, mapping, axis=1)  # adds 36 columns, not 64
print(matrices.shape)
print(matrices[0, :2].tolist())
