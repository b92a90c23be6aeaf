"""Short names for text of any length, which are the same in every process."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hashlib import blake2b


def hex_digest(size: int, text: str) -> str:
    """`size` is in bytes, and each makes two digits."""
    return _blake2b()(text.encode(errors="replace"), digest_size=size).hexdigest()


@cache
def _blake2b() -> "type[blake2b]":
    # Loading OpenSSL would add a tenth to this package's import.
    from hashlib import blake2b

    return blake2b
