"""What a computation consists of, as data, and the decisions about how and where it runs."""
