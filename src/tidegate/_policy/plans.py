"""Tenants' caps, weights and slots, as a worker tells them to the others.

A cap must be exact, so every capped tenant that holds a slot has a line, however many there are. A row carries only a
page of the lines that have changed. The store keeps the pages since the last whole copy, for workers that missed some.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable
from math import inf, isfinite
from typing import NamedTuple

from .flows import ClassState, Flow

Name = tuple[str, str | None]  # of a class, and of a tenant in it

# A whole copy replaces the kept pages when they have this many lines more than twice its own.
_SPARE_LINES = 256
_EARLY_PAGES = 64


class Plan(NamedTuple):
    class_name: str
    tenant: str | None
    held: int
    # A line without these withdraws the tenant's earlier one.
    weight: float = 0.0
    cap: int = 0  # if it has one
    virtual_time: float = 0.0


class Page(NamedTuple):
    """It brings a reader of any page from `after` on up to date. With an `after` of 0 it is a whole copy."""

    after: int = 0
    number: int = 0
    lines: str = ""  # each begins with a line break

    def text(self) -> str:
        return f"{self.after} {self.number}{self.lines}"

    @classmethod
    def read(cls, text: str) -> "Page":
        head = text.partition("\n")[0]
        after, number = map(int, head.split())
        return cls(after, number, text[len(head) :])


class Journal:
    """This worker's lines. The store calls `confirm` once it has the page that `write` gave."""

    def __init__(self, holding: Iterable[Flow]) -> None:
        self.page = Page()
        self._changed = _classes_by_name(holding)
        self._named: dict[Name, ClassState] = {}
        self._plans: dict[Name, Plan] = {}
        self._lines: dict[Name, str] = {}
        self._unconfirmed: dict[Name, int] = {}  # with the slots that the store knows of
        self._confirmed = 0
        self._lines_kept = 0
        self._most_changed = 1000

    def note(self, flow: Flow) -> None:
        request_class = flow.route.request_class
        self._changed[request_class.name, flow.tenant] = request_class
        if len(self._changed) > self._most_changed:  # no row is being written, as in an outage
            self._changed = {
                name: request_class
                for name, request_class in self._changed.items()
                if name in self._plans or self._plan(name, request_class)
            }
            self._most_changed = 1000 + 2 * len(self._changed)

    def write(self, named: Iterable[Flow], now: float) -> Page:
        """Tenants have lines while they hold slots here, and while the row names their flows."""
        before, self._named = self._named, _classes_by_name(named)
        changed, self._changed = self._changed, {}
        for name in before.keys() ^ self._named.keys():
            changed[name] = before.get(name) or self._named[name]
        for name, request_class in changed.items():
            old, plan = self._plans.get(name), self._plan(name, request_class)
            if plan != old:
                self._unconfirmed.setdefault(name, old.held if old else 0)
                if plan:
                    self._plans[name], self._lines[name] = plan, "\n" + json.dumps(plan)
                else:
                    del self._plans[name], self._lines[name]
        if len(self._unconfirmed) > 1000 + 2 * len(self._plans):
            self._unconfirmed = {name: held for name, held in self._unconfirmed.items() if held or name in self._plans}
            self._confirmed = 0
        if self._confirmed and not self._unconfirmed:
            self.page = Page(self._confirmed, self._confirmed)
        elif self._confirmed or self._plans or self.page.number:
            names = self._unconfirmed if self._confirmed else self._lines
            lines = "".join([self._lines.get(name) or f"{line_start(name)}0]" for name in names])
            # By the clock, so that a worker's numbers follow those of any that had its place on the host.
            self.page = Page(self._confirmed, max(self.page.number + 1, int(now * 1e6)), lines)
        return self.page

    def page_to_keep(self) -> Page:
        """The last page, or now and then a whole copy, which makes all earlier pages needless."""
        if self.page.number > self.page.after and self._lines_kept > _SPARE_LINES + 2 * len(self._lines):
            return Page(0, self.page.number, "".join(self._lines.values()))
        return self.page

    def confirm(self, kept: Page) -> None:
        self._lines_kept = (self._lines_kept if kept.after else 0) + kept.lines.count("\n")
        self._confirmed = kept.number
        self._unconfirmed = {}

    def start_again(self) -> None:
        """The store or the readers have lost the pages, so the next is a whole copy."""
        self._confirmed = 0

    def held(self, *, confirmed: bool) -> dict[Name, int]:
        """Each tenant's slots, as of the last page that the store confirmed, or else the last that was written."""
        return {name: plan.held for name, plan in self._plans.items()} | (self._unconfirmed if confirmed else {})

    def _plan(self, name: Name, request_class: ClassState) -> Plan | None:
        tenant = request_class.tenants.get(name[1])
        if tenant is None or (tenant.cap == inf and not request_class.counts_starts):
            return None
        held, cap = tenant.held - tenant.held_elsewhere, 0 if tenant.cap == inf else int(tenant.cap)
        if not held and name not in self._named:
            return None
        return Plan(*name, held, tenant.weight, cap, round(tenant.virtual_time, 4))


class Transcript:
    """Another worker's lines. `count` is told of each that comes or goes, and says whether it knows the class."""

    def __init__(self, count: Callable[[Plan, int], bool]) -> None:
        self.number = 0  # of the last page that was read
        self._count = count
        self._lines: dict[Name, tuple[str, int]] = {}  # and the slots that each tells of
        self._uncounted: dict[str, dict[Name, Plan]] = {}  # by class, which `configure` may yet add
        self._early = deque[Page](maxlen=_EARLY_PAGES)  # those that came after a gap

    @property
    def is_behind(self) -> bool:
        return bool(self._early)

    def held(self, name: Name) -> int:
        return self._lines.get(name, ("", 0))[1]

    def all_held(self) -> dict[Name, int]:
        return {name: held for name, (_, held) in self._lines.items()}

    def follow(self, page: Page) -> None:
        """Read the page in a row."""
        if page.after > self.number:
            self._early.append(page)
        elif page.number > self.number or not page.number:
            self._read(page)
            self._early.clear()
        for class_name, plans in list(self._uncounted.items()):
            if all(self._count(plan, 1) for plan in plans.values()):
                del self._uncounted[class_name]

    def catch_up(self, kept: Iterable[str]) -> None:
        """Read pages from the store. A bad one raises `ValueError`."""
        if self._early:
            for page in [*map(Page.read, kept), *self._early]:
                if page.after <= self.number < page.number:
                    self._read(page)
            if self.number >= self._early[-1].number:
                self._early.clear()

    def _read(self, page: Page) -> None:
        lines = page.lines.split("\n")[1:]
        gone = {} if page.after else {line: name for name, (line, _) in self._lines.items()}
        new = [(line, _read_plan(line)) for line in lines if gone.pop(line, None) is None]
        for name in gone.values():
            self._withdraw(name)
        for line, plan in new:
            self._withdraw(name := plan[:2])
            if plan.weight:
                self._lines[name] = line, plan.held
                if plan.class_name in self._uncounted or not self._count(plan, 1):
                    self._uncounted.setdefault(plan.class_name, {})[name] = plan
        self.number = page.number

    def _withdraw(self, name: Name) -> None:
        _, held = self._lines.pop(name, ("", 0))
        if self._uncounted.get(name[0], {}).pop(name, None) is None and held:
            self._count(Plan(*name, held), -1)


def line_start(name: Name) -> str:
    """What comes before the number of slots in the tenant's line."""
    return f"\n{json.dumps(name)[:-1]}, "


def _classes_by_name(flows: Iterable[Flow]) -> dict[Name, ClassState]:
    return {(flow.route.request_class.name, flow.tenant): flow.route.request_class for flow in flows}


def _read_plan(line: str) -> Plan:
    try:
        class_name, tenant, held, weight, cap, virtual_time = plan = Plan(*json.loads(line))
        if (
            type(class_name) is str
            and (tenant is None or type(tenant) is str)
            and 0 <= held < 2**31
            and weight >= 0
            and cap >= 0
            and isfinite(weight + virtual_time)
        ):
            return plan
    except (TypeError, OverflowError):
        pass
    raise ValueError("not a tenant's plan")
