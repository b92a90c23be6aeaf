"""SIGTERM on real servers, set up as the examples are."""
