"""How the command fails."""


class Mistake(Exception):
    """Something that the user can fix. The message says how."""
