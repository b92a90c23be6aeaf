"""Optional modules that carry the deadline further. Each imports its own library, and patches nothing."""
