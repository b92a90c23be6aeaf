"""A priority queue whose items can change their keys."""

from heapq import heapify, heappop, heappush
from typing import Generic, TypeVar

Item = TypeVar("Item")
Key = tuple[float, ...]


class LazyHeap(Generic[Item]):
    """An outdated entry stays in the heap until it comes to the top, or until there are too many."""

    def __init__(self) -> None:
        self._heap: list[tuple[Key, int, Item]] = []
        self._current: dict[Item, tuple[Key, int, Item]] = {}
        self._puts = 0

    def put(self, item: Item, key: Key) -> None:
        if (known := self._current.get(item)) and known[0] == key:
            return
        self._puts += 1
        entry = self._current[item] = key, self._puts, item
        heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._current) + 16:
            self._heap = list(self._current.values())
            heapify(self._heap)

    def remove(self, item: Item) -> None:
        self._current.pop(item, None)

    def first(self) -> Item | None:
        """The item with the lowest key."""
        heap = self._heap
        while heap and self._current.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        return heap[0][2] if heap else None
