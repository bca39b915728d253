"""The enstrophy of a periodic flow, from one read of its three velocity fields."""

import argparse

import dask.array as da
import numpy as np
from distributed import Client

import mgreduce


def taylor_green_vortex(side: int) -> list[da.Array]:
    """A flow in a box of 2π on each side, in place of a solver's output. Its enstrophy is 3/8."""
    line = da.arange(side, chunks=side // 2, dtype="f4") * (2 * np.pi / side)
    x, y, z = line[:, None, None], line[:, None], line
    u, v = np.sin(x) * np.cos(y) * np.cos(z), -np.cos(x) * np.sin(y) * np.cos(z)
    return [u, v, 0 * u]


def derivative(field: da.Array, axis: int) -> da.Array:
    """A central difference that wraps around the box."""
    spacing = 2 * np.pi / field.shape[axis]
    return (da.roll(field, -1, axis) - da.roll(field, 1, axis)) / (2 * spacing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512, help="default: %(default)s")
    side = parser.parse_args().side

    with mgreduce.local_cluster() as cluster, Client(cluster):
        u, v, w = map(mgreduce.distribute, taylor_green_vortex(side))
        vorticity = [
            derivative(w, 1) - derivative(v, 2),
            derivative(u, 2) - derivative(w, 0),
            derivative(v, 0) - derivative(u, 1),
        ]
        # The twelve rolls are views, so neither they nor the vorticity are ever stored.
        enstrophy = mgreduce.mean(sum(part**2 for part in vorticity) / 2)
        print(f"enstrophy {mgreduce.to_host(enstrophy).compute():.6f}")


# Workers are processes that import this file.
if __name__ == "__main__":
    main()
