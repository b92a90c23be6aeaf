"""Labels for gates or backlogs, several of which may have one name."""

from collections.abc import Iterable
from itertools import count
from typing import Generic, Protocol, TypeVar
from weakref import WeakValueDictionary


class Named(Protocol):
    name: str

    def _place(self) -> str:
        """Where its counts are kept, in words that all workers agree on."""


_Named = TypeVar("_Named", bound=Named)


class Living(Generic[_Named]):
    """Those that have not been collected, oldest first."""

    def __init__(self) -> None:
        self._numbers = count()
        self._members: WeakValueDictionary[int, _Named] = WeakValueDictionary()

    def add(self, member: _Named) -> None:
        self._members[next(self._numbers)] = member

    def all(self) -> list[_Named]:
        return [member for weak in self._members.valuerefs() if (member := weak()) is not None]


def labelled(oldest_first: Iterable[_Named]) -> dict[str, _Named]:
    """The newest of a name has that name, as older ones may be an app factory's garbage. Those are `name@place`.

    Of several with one name and one place, which have the same counts, only the newest is kept.
    """
    places = [(each._place(), each) for each in oldest_first]
    newest = {each.name: place for place, each in places}
    return {each.name if place == newest[each.name] else f"{each.name}@{place}": each for place, each in places}
