"""Text from callers, made safe to keep."""

from functools import partial

from .._config.tenants import Tenant
from .._runtime.digests import hex_digest

_LONGEST_TENANT = 200

digest = partial(hex_digest, 12)


def identify(tenant: object) -> tuple[str | None, Tenant | None]:
    """A tenant's id as text of bounded length, and its plan if it has one."""
    if tenant is None:
        return None, None
    plan = tenant if isinstance(tenant, Tenant) else None
    text = str(plan.id if plan else tenant)
    return text if len(text) <= _LONGEST_TENANT else f"{text[:32]}...{digest(text)}", plan
