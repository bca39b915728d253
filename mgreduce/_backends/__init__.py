"""The code that touches data: NumPy on the CPU, and our own kernels on a GPU."""
