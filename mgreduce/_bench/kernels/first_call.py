"""Run as a module in a fresh process: prints the seconds that the first sum on a GPU takes."""

from mgreduce._bench.arrays import ArraySpec, build_array
from mgreduce._bench.kernels.libraries import our_sum, wait_for_cupy
from mgreduce._bench.timing import median_seconds

if __name__ == "__main__":
    import cupy

    # Building the array starts the CUDA context, and compiles nothing.
    array, _ = build_array(ArraySpec((256, 256, 256), "float32"), cupy)
    wait_for_cupy()
    print(median_seconds(our_sum(array, None), calls=1, rounds=1))
