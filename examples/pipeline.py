"""A pipeline with reductions in the middle: standardise each plane, then count its outliers."""

import dask.array as da
from distributed import Client

import mgreduce


def main() -> None:
    with mgreduce.local_cluster() as cluster, Client(cluster):
        # A ramp in which every 1,000th voxel is a hot pixel.
        voxel = da.arange(8 * 100 * 100, chunks=2 * 100 * 100).reshape(8, 100, 100)
        volume = mgreduce.distribute(da.where(voxel % 1000 == 0, 1e4, voxel % 100).astype("f4"))

        plane = mgreduce.stats(volume, ["mean", "std"], axis=(1, 2), keepdims=True)
        scores = (volume - plane["mean"]) / plane["std"]
        outliers = mgreduce.count_nonzero(scores > 5, axis=(1, 2))
        print(mgreduce.to_host(outliers).compute().tolist())


# Workers are processes that import this file.
if __name__ == "__main__":
    main()
