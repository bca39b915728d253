"""What stops a benchmark before it starts."""


class BenchmarkError(Exception):
    """The benchmark can't run as asked. The message gives the cause and the cure."""
