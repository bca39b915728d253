"""The direct route: the client asks workers to reduce the chunks that they hold, with no task."""
