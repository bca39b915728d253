"""Variables as .npz, each under its name."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mgreduce._files.writers.layout import OutputLayout, Put
from mgreduce._files.writers.npy import write_header
from mgreduce._files.writers.spool import open_spool


@contextmanager
def write_npz(path: Path, layout: OutputLayout) -> Iterator[Put]:
    with open_spool(layout, path.parent) as spool:
        yield spool.put
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in spool.arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    write_header(member, array.shape, array.dtype)
                    for slab in array.slabs():
                        member.write(slab.tobytes())
