"""The public functions. They check their arguments, and turn each call into a request."""
