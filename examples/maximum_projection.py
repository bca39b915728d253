"""The maximum projection of a microscope stack, saved as a TIFF.

python examples/maximum_projection.py stack.tif projection.tif
"""

import argparse
from pathlib import Path

import tifffile

import mgreduce

parser = argparse.ArgumentParser(description="Project a stack along its z axis.")
parser.add_argument("stack", type=Path, help="a TIFF, a folder of slices, or any other volume")
parser.add_argument("output", type=Path, help="the TIFF to write")
arguments = parser.parse_args()

try:
    stack = mgreduce.open_volume(arguments.stack)
except (OSError, ValueError) as error:
    parser.error(str(error))
contents = mgreduce.describe(arguments.stack)
axes = contents.variables[contents.default].axes
projection = mgreduce.max(stack, axis=axes.index("z") if "z" in axes else 0).compute()

with arguments.output.open("xb") as file:  # never replaces a file
    tifffile.imwrite(file, projection, photometric="minisblack")
print(f"{stack.shape} -> {projection.shape}")
