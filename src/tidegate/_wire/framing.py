"""When a caller holds the whole of a response, which can be before the app has said that it is done."""

from math import inf


def bytes_promised(method: str, status: str, content_length: str | bytes) -> float:
    """How much body completes the response. Without a declared length, only the app's last word does."""
    if status in ("204", "304"):
        return 0
    try:
        length = int(content_length)
    except ValueError:
        return inf
    return 0 if method == "HEAD" else length
