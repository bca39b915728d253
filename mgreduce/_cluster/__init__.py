"""Starts clusters, puts arrays on their workers, and minds their devices and memory."""
