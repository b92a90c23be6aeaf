"""Text from callers, made safe to keep."""

_LONGEST_TENANT = 200


def tenant_key(tenant: object) -> str | None:
    """A tenant as text of bounded length."""
    if tenant is None:
        return None
    text = str(tenant)
    return text if len(text) <= _LONGEST_TENANT else f"{text[:32]}...{digest(text)}"


def digest(text: str) -> str:
    # Loading OpenSSL would add a tenth to this package's import.
    from hashlib import blake2b

    return blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()
