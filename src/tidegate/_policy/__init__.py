"""Every decision. No I/O and no locks: time and randomness are arguments."""
