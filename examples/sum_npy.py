"""Sum a .npy file on this machine's GPUs, or on its CPUs if it has none.

python examples/sum_npy.py volume.npy --axis 1
"""

import argparse

from distributed import Client

import mgreduce


def main() -> None:
    parser = argparse.ArgumentParser(description="Sum a .npy file on a local cluster.")
    parser.add_argument("path", help="the .npy file")
    parser.add_argument("--axis", type=int, nargs="+", help="axes to sum over (default: all)")
    arguments = parser.parse_args()
    axis = tuple(arguments.axis) if arguments.axis else None

    try:
        volume = mgreduce.open_volume(arguments.path)  # Reads the header alone.
    except OSError as error:
        parser.error(str(error))

    # A LocalCUDACluster where there are GPUs. Each worker reads its own chunks of the file.
    with mgreduce.local_cluster() as cluster, Client(cluster):
        print(f"{volume.shape} {volume.dtype} on a {type(cluster).__name__}")
        try:
            total = mgreduce.sum(volume, axis=axis)  # Lazy, like any Dask array.
        except (TypeError, ValueError) as error:
            parser.error(str(error))
        print(mgreduce.to_host(total).compute())


# Workers are processes that import this file.
if __name__ == "__main__":
    main()
