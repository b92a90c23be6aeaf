"""Where a gate's workers meet: in one process's memory, in files on a host, or in Redis."""
