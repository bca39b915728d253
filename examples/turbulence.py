"""Plane-averaged statistics of a channel flow, from one read of its three velocity fields."""

import argparse
from itertools import combinations_with_replacement

import dask.array as da
import numpy as np
from distributed import Client

import mgreduce

PLANE = (0, 2)  # along the stream and across it. Axis 1 runs from wall to wall


def channel_flow(side: int) -> dict[str, da.Array]:
    """A parabolic profile with waves on it, in place of a solver's output."""
    line = da.arange(side, chunks=side // 4, dtype="f4") / side
    x, y, z = line[:, None, None], line[:, None], line
    wave, ripple = (np.sin(2 * np.pi * (turns * x + z)) + 0 * y for turns in (1, 3))
    return {"u": 4 * y * (1 - y) + 0.2 * wave, "v": 0.1 * (ripple - wave), "w": 0.1 * ripple}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512, help="default: %(default)s")
    side = parser.parse_args().side

    with mgreduce.local_cluster() as cluster, Client(cluster):
        fields = {name: mgreduce.distribute(own) for name, own in channel_flow(side).items()}
        profiles = {name: mgreduce.mean(own, PLANE) for name, own in fields.items()}
        for a, b in combinations_with_replacement(fields, 2):
            profiles[f"{a}'{b}'"] = mgreduce.cov(fields[a], fields[b], PLANE, ddof=0)
        # Three means and six Reynolds stresses share one launch on each GPU.
        [profiles] = mgreduce.compute(mgreduce.to_host(profiles))

    for name, profile in profiles.items():
        print(f"{name:<5}{profile[side // 2]:8.4f}")


# Workers are processes that import this file.
if __name__ == "__main__":
    main()
