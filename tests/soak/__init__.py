"""A long flood, in process."""
