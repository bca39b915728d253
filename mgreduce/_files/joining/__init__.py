"""Several files as one array."""
