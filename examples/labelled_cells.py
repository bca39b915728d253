"""The size, mean intensity and centroid of each cell of a segmented volume."""

import dask.array as da
import numpy as np
from scipy import ndimage

import mgreduce

# In place of a microscope's stack and its segmentation: five balls, each brighter than the last.
shape, radius = (32, 96, 96), 6
centres = [(8, 20, 20), (10, 70, 30), (16, 48, 48), (22, 25, 75), (24, 80, 70)]
grid = np.indices(shape, sparse=True)
labels = np.zeros(shape, np.uint16)  # 0 is the background
for label, centre in enumerate(centres, 1):
    labels[sum((own - at) ** 2 for own, at in zip(grid, centre, strict=True)) <= radius**2] = label
image = np.random.default_rng(0).poisson(20 + 100 * labels).astype(np.uint16)

stack, cells = da.from_array(image, 32), da.from_array(labels, 32)
size = len(centres) + 1  # Dask labels aren't known until they are read
intensity = mgreduce.stats_by(stack, cells, ["count", "mean"], size=size)
# A centroid is the mean position, weighted by intensity. Broadcasting stores no positions.
centroid = [
    mgreduce.stats_by(np.broadcast_to(own, shape), cells, "mean", size=size, weights=stack)["mean"]
    for own in grid
]
intensity, centroid = mgreduce.compute(intensity, centroid)
centroid = np.stack(centroid, axis=1)

index = np.arange(size)
np.testing.assert_allclose(intensity["mean"], ndimage.mean(image, labels, index))
np.testing.assert_allclose(centroid, ndimage.center_of_mass(image, labels, index))

print("cell  voxels   mean     z     y     x")
for cell in index[1:]:
    position = "".join(f"{own:6.1f}" for own in centroid[cell])
    print(f"{cell:>4}  {intensity['count'][cell]:>6}  {intensity['mean'][cell]:5.1f}{position}")
