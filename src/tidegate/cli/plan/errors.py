"""How the command fails."""


class Mistake(Exception):
    """Something that the user can mend. The message says how."""
