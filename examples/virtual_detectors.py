"""Virtual detectors for 4D-STEM, on diffraction frames that arrive one batch at a time."""

import numpy as np

import mgreduce

SCAN, SIDE = 16, 48  # the probe visits SCAN² positions, and each gives a frame of SIDE² pixels
radii = np.hypot(*np.indices((SIDE, SIDE)) - SIDE // 2)
detectors = {"bright field": radii < 8, "dark field": (radii >= 14) & (radii < 22)}
masks = np.stack(list(detectors.values())).astype(np.float32)
particle = np.hypot(*np.indices((SCAN, SCAN)) - SCAN // 2) < 4


def camera():
    """Stands in for the microscope: a batch is one row of the scan. CuPy batches work alike."""
    rng = np.random.default_rng(0)
    for row in particle:
        # The particle scatters a quarter of the beam into the ring.
        scattered = 0.25 * row[:, None, None]
        beam, ring = masks / masks.sum((1, 2), keepdims=True)
        frames = rng.poisson(10_000 * ((1 - scattered) * beam + scattered * ring))
        frames[:, 3, 40] = 900  # a hot pixel
        yield frames.astype(np.uint16)


pixels = mgreduce.Running(["mean", "var"], axis=0)  # for each pixel, over all frames
images = []
for frames in camera():
    # One read of the batch serves all the detectors, and no frame is kept.
    images.append(mgreduce.tensordot(frames, masks, ((1, 2), (1, 2))))
    pixels.update(frames)
images = np.stack(mgreduce.to_host(images))  # by row, column and detector

print("detector      on the particle  beside it")
for name, image in zip(detectors, np.moveaxis(images, -1, 0), strict=True):
    print(f"{name:<13} {image[particle].mean():15.0f} {image[~particle].mean():10.0f}")

# Counts of electrons vary at least as much as their mean. A hot pixel's don't.
found = mgreduce.to_host(pixels.result())
print("hot pixels:", np.argwhere(found["var"] < found["mean"] / 10).tolist())
