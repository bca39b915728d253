"""Array reductions at memory speed, on one GPU, many, or none."""

__version__ = "0.1.0"
