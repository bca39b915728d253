"""Results as files, written block by block, with one small writer a format."""
