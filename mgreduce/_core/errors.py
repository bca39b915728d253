"""The errors that mgreduce raises beyond NumPy's own."""


class GpuUnavailableError(RuntimeError):
    """A GPU was asked for, and CuPy, the driver or the device is missing."""
