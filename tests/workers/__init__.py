"""One limit for several processes, on real servers and a real Redis."""
