"""What `protect` does for each framework."""
