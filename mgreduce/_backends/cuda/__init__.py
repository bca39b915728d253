"""The GPU back end: layout, config, compile, launch."""
