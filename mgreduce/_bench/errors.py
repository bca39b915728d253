"""What stops a benchmark before it starts, and how a case's own error is recorded."""


class BenchmarkError(Exception):
    """The benchmark can't run as asked. The message gives the cause and the cure."""


def one_line(error: Exception) -> str:
    return " ".join([f"{type(error).__name__}:", *str(error).split()])
