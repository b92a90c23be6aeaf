"""How workers that cannot reach Redis divide the limit, and each cap, without a word to each other.

Each worker keeps the slots that it held, and the free ones go to those that held the fewest. All work that out from
the same rows, so the shares add up to the limit. While nobody holds more than an even share, the result does not
depend on the holdings, so only then may rows go unpublished.
"""

import os
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from .._policy.plans import Name
from .files import digest

if TYPE_CHECKING:
    from .shared_memory import SharedMemory


class Holdings(NamedTuple):
    """One worker's slots, by the digests that stand for classes in Redis, and by tenant."""

    classes: Mapping[str, int] = {}
    tenants: Mapping[Name, int] | None = None  # None if some of its pages were missed


def even_share(limit: int, rank: int, workers: int) -> int:
    return (limit - rank + workers - 1) // workers


def divide(limit: int, held: Sequence[int]) -> list[int]:
    """No share is below what its worker holds. Of equals, the earlier gets a slot first."""

    def shares(dealt: int) -> list[int]:
        return [max(each, even_share(dealt, rank, len(held))) for rank, each in enumerate(held)]

    if sum(held) > limit:  # the limit has been lowered
        return [each * limit // sum(held) for each in held]
    return shares(bisect_right(range(limit + 1), limit, key=lambda dealt: sum(shares(dealt))) - 1)


class Shares:
    """The shares of a worker that knew the others."""

    def __init__(self, worker: bytes, own: Sequence[Holdings], others: Mapping[bytes, Holdings], *, exact: bool):
        """Redis has one of the `own` rows, as a write that got no answer may have arrived.

        Unless the others' rows are `exact`, slots that look free may have been taken, and are left alone.
        """
        self._worker = worker
        self._views = [dict(sorted({**others, worker: each}.items())) for each in own]
        self._exact = exact
        self.others = others.keys()
        self._limit = -1

    def of_limit(self, limit: int) -> int:
        if limit != self._limit:
            self._limit = limit
            self._totals = [
                self._divide(limit, {worker: sum(each.classes.values()) for worker, each in view.items()}, self._exact)
                for view in self._views
            ]
        return min(totals[self._worker] for totals in self._totals)

    def of_class(self, class_name: str, cap: int) -> int:
        name = digest(class_name)
        return self._of_cap(name, cap, lambda each: each.classes.get(name, 0), self._exact)

    def of_tenant(self, class_name: str, tenant: str | None, cap: int) -> int:
        name = class_name, tenant
        exact = self._exact and all(each.tenants is not None for each in self._views[0].values())
        return self._of_cap(repr(name), cap, lambda each: (each.tenants or {}).get(name, 0), exact)

    def _of_cap(self, name: str, cap: int, slots: Callable[[Holdings], int], exact: bool) -> int:
        shares = []
        for view, totals in zip(self._views, self._totals, strict=True):
            # In an order of its own, so that small caps do not all fall to one worker.
            able = sorted((each for each in view if totals[each]), key=lambda each: digest(f"{each!r}{name}"))
            held = {each: slots(view[each]) for each in able}
            shares.append(self._divide(cap, held, exact)[self._worker] if self._worker in held else 0)
        return min(shares)

    def _divide(self, limit: int, held: dict[bytes, int], exact: bool) -> dict[bytes, int]:
        most = limit if exact else min(limit, sum(held.values()))
        return dict(zip(held, divide(most, list(held.values())), strict=True))


class ServerShares:
    """The shares of a worker that has never reached Redis, and so knows only its own server.

    If others there have reached it, the limit has been divided already, and this worker can only succeed one of them.
    """

    others: Sequence[bytes] = ()

    def __init__(self, shared: "SharedMemory | None") -> None:
        self._shared = shared
        self._is_late = shared is not None and (shared.directory / "reached").exists()
        self._inherited = 0

    def of_limit(self, limit: int) -> int:
        if self._shared is None:
            return limit
        live = sorted({*self._shared.live_indexes(), self._shared.index})
        if not self._is_late:
            return even_share(limit, live.index(self._shared.index), len(live))
        self._inherited = self._inherited or self._inherit(self._shared, live)
        return min(limit, self._inherited)

    def of_class(self, class_name: str, cap: int) -> int:
        return 0 if self._is_late else self.of_limit(cap)

    def of_tenant(self, class_name: str, tenant: str | None, cap: int) -> int:
        return self.of_class(class_name, cap)

    def _inherit(self, shared: "SharedMemory", live: list[int]) -> int:
        own = shared.directory / f"share-{shared.index}"
        for path in [own, *shared.directory.glob("share-*")]:
            with suppress(OSError, ValueError):  # another worker was first
                if path == own or int(path.name.partition("-")[2]) not in live:
                    os.rename(path, own)
                    if share := int(own.read_text()):
                        return share
        return 0


def bequeath(shared: "SharedMemory | None", share: int | None) -> None:
    """Leave this worker's share to its successor. A worker that is in touch with Redis has none to leave."""
    if shared is not None:
        with suppress(OSError):
            (shared.directory / "reached").touch()
            if share is not None:
                (shared.directory / f"share-{shared.index}").write_text(str(share))
                return
            others = {f"share-{index}" for index in shared.live_indexes() if index != shared.index}
            for path in [*shared.directory.glob("spare-*"), *shared.directory.glob("share-*")]:
                if path.name not in others:
                    path.unlink(missing_ok=True)


def even_out(shared: "SharedMemory", share: int, held: int) -> tuple[int, int]:
    """Pass slots between a server's workers. Gives this worker's new share, and how much of it to use.

    Slots on their way are a file, which only one worker can delete. So a race can delay them, but never add any.
    """
    due = share
    with suppress(OSError, ValueError):  # another worker has just changed a file
        paths = {index: shared.directory / f"share-{index}" for index in shared.live_indexes()}
        shares = {index: int(path.read_text()) for index, path in paths.items() if path.exists()}
        shares[shared.index] = share
        spares = {path: int(path.name.split("-")[1]) for path in shared.directory.glob("spare-*")}
        due = even_share(sum(shares.values()) + sum(spares.values()), sorted(shares).index(shared.index), len(shares))
        if (spare := share - max(due, held)) > 0:
            share -= spare
            bequeath(shared, share)
            (shared.directory / f"spare-{spare}-{os.urandom(8).hex()}").touch()
        for path, slots in spares.items():
            if share < due:
                path.unlink()
                share += slots
                bequeath(shared, share)
    return share, min(share, due)
