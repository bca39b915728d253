"""The GPU back end: layout, plan, compile, launch."""
