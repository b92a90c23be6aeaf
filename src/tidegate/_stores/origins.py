"""Tells gates without a name apart, in a way that all of a server's workers agree on."""

import sys
import threading
from collections import Counter, defaultdict
from traceback import walk_stack
from weakref import finalize

_PACKAGE = __name__.partition(".")[0]


class _Numbers(threading.local):
    """For each thread, because threads that race to fill a cache mean to make one gate."""

    def __init__(self) -> None:
        self.issued: Counter[str] = Counter()
        self.free: defaultdict[str, list[int]] = defaultdict(list)


_numbers = _Numbers()


class Origin:
    """The function or module that is making a gate, and which of its gates this is.

    It has no path and no line number, so that the workers of two releases still agree during a reload.
    """

    def __init__(self) -> None:
        frames = (frame for frame, _ in walk_stack(sys._getframe()))
        callers = ((frame.f_globals.get("__name__", ""), frame.f_code.co_qualname) for frame in frames)
        maker = next((f"{module}:{name}" for module, name in callers if module.partition(".")[0] != _PACKAGE), "")
        self._free = _numbers.free[maker]
        if self._free:
            self._number = self._free.pop()
        else:
            self._number = _numbers.issued[maker]
            _numbers.issued[maker] += 1
        self._maker = maker

    def use(self) -> str:
        """A name for the gate's files, which a later gate can take over once this one has gone.

        A gate that was never used keeps its number, because workers need not collect it at the same moment.
        """
        finalize(self, self._free.append, self._number)
        return str(self)

    def __str__(self) -> str:
        return f"{self._maker}#{self._number}"
