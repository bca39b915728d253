"""Benchmarks of the public functions. The modules here are shared; each package is a command."""
