"""The alert rules and the dashboard in examples/monitoring."""
