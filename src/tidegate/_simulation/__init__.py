"""The policy that serves requests, driven in virtual time."""
