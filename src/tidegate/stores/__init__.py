"""Where a gate's workers meet."""
