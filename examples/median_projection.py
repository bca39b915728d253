"""Contrast limits and a median projection of a stack, both exact for any chunking."""

import dask.array as da
import numpy as np

import mgreduce

# In place of mgreduce.open_volume("stack.tif"): a bright spot, shot noise and a few hot pixels.
rng = da.random.default_rng(0)
y, x = np.ogrid[-64:64, -64:64]
scene = 100 + 900 * np.exp(-(x**2 + y**2) / 800)
shape, chunks = (31, *scene.shape), (8, -1, -1)
counts = rng.poisson(scene, shape, chunks=chunks)
stack = da.where(rng.random(shape, chunks=chunks) < 0.001, 65535, counts).astype(np.uint16)

limits, projection = mgreduce.compute(
    mgreduce.percentile(stack, [0.5, 99.5]), mgreduce.median(stack, axis=0)
)
image = np.interp(projection, limits, (0, 255)).astype(np.uint8)  # ready to show

whole = stack.compute()
np.testing.assert_allclose(limits, np.percentile(whole, [0.5, 99.5]), rtol=1e-12)
np.testing.assert_array_equal(projection, np.median(whole, axis=0))

print("what        least  greatest")
shown = {"stack": whole, "limits": limits, "projection": projection, "image": image}
for name, values in shown.items():
    print(f"{name:<10}  {values.min():>5.0f}  {values.max():>8.0f}")
