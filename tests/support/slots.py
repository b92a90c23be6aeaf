"""Requests made through `gate.slot()`, each in a thread of its own."""

import threading

from tidegate import Overloaded

from .servers import PATIENCE, until


class Visit:
    """Asks for a slot at once, and keeps it until `leave()`."""

    def __init__(self, gate, *class_name, **options):
        self.ticket = self.refusal = None
        self._leave = threading.Event()
        self._thread = threading.Thread(target=self._visit, args=(gate.slot(*class_name, **options),), daemon=True)
        self._thread.start()

    def _visit(self, slot):
        try:
            with slot as self.ticket:
                self._leave.wait(PATIENCE * 2)
        except Overloaded as refusal:
            self.refusal = refusal

    def runs(self):
        until(lambda: self.ticket or self.refusal)
        assert self.ticket, self.refusal
        return self

    def refused(self):
        until(lambda: self.ticket or self.refusal)
        assert self.refusal, "it ran"
        return self.refusal

    def leave(self):
        self._leave.set()
        self._thread.join(PATIENCE)

    def leave_when_served(self):
        self._leave.set()
