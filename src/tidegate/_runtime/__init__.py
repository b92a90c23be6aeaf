"""Event loops, threads, processes and forks."""
