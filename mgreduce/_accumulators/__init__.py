"""Accumulators: arithmetic that knows no memory layout, in CUDA and in NumPy."""
