"""What a reader raises when a file's content is at fault."""


class UnreadableFileError(OSError, ValueError):
    """A file is damaged, truncated, pickled or in an unknown format. The message names it."""
