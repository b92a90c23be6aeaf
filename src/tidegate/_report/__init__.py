"""What the gate tells its operators: snapshots, metrics and the log of sheds."""
