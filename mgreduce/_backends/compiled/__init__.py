"""Folds host arrays with the kernels' own headers, compiled by the system's C++ compiler."""
