"""The direct route: resident chunks are reduced on a request to their workers, with no task."""
