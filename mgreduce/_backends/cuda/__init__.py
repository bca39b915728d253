"""The GPU back end: it chooses a kernel for a layout, compiles it and launches it."""
