"""The gate's keys in Redis, and the scripts that write its rows."""

import json
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from redis import RedisError

from .._policy.plans import Name, Page, line_start
from .._policy.rows import IDLE_ROW
from .redis_address import Address
from .redis_connection import Connection, Denied, Unreachable

HEARTBEAT = 1.0
LEASE = 6.0
_SAMPLE_BATCHES = 64
_KEEP_SAMPLES = 24 * 3600
_HOLDING = re.compile(r"([0-9a-fA-F]+)=([0-9]+)")
_ROUND_TRIP = re.compile(rb",~([0-9]{1,7})")
_REFUSAL = re.compile(rb"NOPERM|ACL|permission|can't (run|access|publish)")

# A row is stored as "written-at watching sequence holdings payload", and comes back with its age for written-at.
# The script knows no policy. It writes unless the other workers' holdings have grown by more than the slack, or are
# above a tenant's share. Holdings are "class=slots", then the worker's last page of plans as "@number", and its round
# trip as "~microseconds". While any worker watches, every worker is told of every row.
#
# Each worker's pages are a stream that expires with its row. The writer says how far it has read each stream, and what
# the tenants that ask for slots held there by then. The script reads on from there, and gives back those pages.
_WRITE = """
local worker, text, slack, expected, has_row, lease = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4], ARGV[5], ARGV[6]
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local rows, held, watched, was_watching, own = {}, {}, false, false, 0
local after, number, page, starts, shares, read = ARGV[9], ARGV[10], ARGV[11], {}, {}, {}
local missed, is_unsure = {}, false
for start, most in string.gmatch(ARGV[12], '(\\n[^\\n]* )(%d+)') do
    starts[#starts + 1], shares[#shares + 1] = start, tonumber(most)
end
for i = 3, #KEYS do read[string.match(KEYS[i], '[^:]*$')] = i end
local function count_tenants(other, last)
    if not read[other] then is_unsure = true return end
    local figures = {}
    for figure in string.gmatch(ARGV[10 + read[other]], '%d+') do figures[#figures + 1] = figure end
    local at = table.remove(figures, 1)
    if tonumber(at) < tonumber(last) then
        for _, entry in ipairs(redis.call('XRANGE', KEYS[read[other]], at .. '-1', '+')) do
            local lines = entry[2][2]
            missed[#missed + 1], at = {other, lines}, string.match(entry[1], '%d+')
            for i, start in ipairs(starts) do
                local _, ends = string.find(lines, start, 1, true)
                if ends then figures[i] = string.match(lines, '^%d+', ends + 1)
                elseif string.sub(lines, 1, 2) == '0 ' then figures[i] = 0 end
            end
        end
        is_unsure = is_unsure or at ~= last
    end
    for i = 1, #shares do shares[i] = shares[i] - figures[i] end
end
local function has_page(id) return #redis.call('XRANGE', KEYS[2], id, id) > 0 end
local function reply(granted, lost) return {granted, own, table.concat(rows, '\\n'), missed, lost or 0} end
local all = redis.call('HGETALL', KEYS[1])
for i = 1, #all, 2 do
    local written, watching, sequence, holdings = string.match(all[i + 1], '^(%d+%.%d+) ([01]) (%d+) (%S+) ')
    if not written or math.abs(now - written) > tonumber(lease) then
        redis.call('HDEL', KEYS[1], all[i])
        if not written then rows[#rows + 1] = all[i] end
    elseif all[i] == worker then
        -- A write that timed out can still arrive, after a later one.
        if tonumber(sequence) > tonumber(string.match(text, '^[01] (%d+)')) then return {0, 1, '', {}, 0} end
        own, was_watching = 1, watching == '1'
    else
        rows[#rows + 1] = all[i] .. ' ' .. math.max(0, now - written) .. string.sub(all[i + 1], #written + 1)
        watched = watched or watching == '1'
        for class, count in string.gmatch(holdings, '(%x+)=(%d+)') do held[class] = (held[class] or 0) + count end
        local last = string.match(holdings, ',@(%d+)')
        if last then count_tenants(all[i], last) end
    end
end
-- A failover can lose pages.
if after ~= '0' and not has_page(after) then return reply(0, 1) end
if slack then
    for class, count in string.gmatch(expected, '(%x+)=(%d+)') do held[class] = (held[class] or 0) - count end
    for _, growth in pairs(held) do slack = slack - (ARGV[8] == '1' and growth or math.max(0, growth)) end
    for _, most in pairs(shares) do if most < 0 or is_unsure then slack = -1 end end
    if slack < 0 or own < tonumber(has_row) then return reply(0) end
end
if number ~= '0' then
    if number ~= after and not has_page(number) then
        redis.call('XADD', KEYS[2], 'MAXLEN', after == '0' and '1' or '1000000000', number .. '-0', 'page', page)
    end
    redis.call('PEXPIRE', KEYS[2], lease)
end
redis.call('HSET', KEYS[1], worker, string.format('%.3f ', now) .. text)
redis.call('PEXPIRE', KEYS[1], lease)
if #rows > 0 then
    local watching = string.sub(text, 1, 1) == '1'
    -- A user without channels must still be counted, so these may fail.
    if not (watched or was_watching) and (watching or own == 0) then
        for _, row in ipairs(rows) do redis.pcall('PUBLISH', ARGV[7], row) end
    end
    if watched or was_watching or watching or own == 0 then redis.pcall('PUBLISH', ARGV[7], worker .. ' 0 ' .. text) end
end
return reply(1)
"""
_LEAVE = "redis.call('HDEL', KEYS[1], ARGV[1]) redis.call('HDEL', KEYS[2], ARGV[1])"
_SWAP_SAMPLES = """
if ARGV[2] ~= '' then
    redis.call('XADD', KEYS[1], 'MAXLEN', '~', ARGV[4], '*', ARGV[1], ARGV[2])
    redis.call('PEXPIRE', KEYS[1], ARGV[5])
end
return redis.call('XRANGE', KEYS[1], ARGV[3], '+')
"""
# Tries each command that the scripts use, and gives each one's error. Redis checks permissions before types.
_TRY_COMMANDS = """
local key, errors = KEYS[1], {}
local function try(command, ...)
    local reply = redis.pcall(command, ...)
    if type(reply) == 'table' and reply.err then errors[#errors + 1] = {command, reply.err} end
end
try('time') try('set', key, 0, 'PX', 1000) try('get', key) try('incrby', key, 0) try('pttl', key)
try('hset', key, 0, 0) try('hgetall', key) try('hdel', key, 0) try('xadd', key, '*', 0, 0) try('xrange', key, '-', '+')
try('pexpire', key, 1000) try('publish', key, '')
return errors
"""


class Write(NamedTuple):
    payload: str
    held: Counter[str]  # by class
    watching: bool  # asks to be told of the others' writes
    others_held: Counter[str]
    slack: int | None  # None: write whatever the others hold
    has_row: bool  # if Redis has lost our row, it has lost the others' too
    page: Page = Page()  # to keep
    tenants_shares: Mapping[Name, int] = {}  # the most that the others may hold, of each tenant that asks for a slot
    # For each worker with plans, the last page of them that we have read, and then its slots of each of those tenants.
    pages_read: Mapping[bytes, Sequence[int]] = {}
    any_class: bool = False  # a slot that one class has freed is as good as another's


class Reply(NamedTuple):
    granted: bool
    had_row: bool
    rows: list[bytes]  # the other workers'
    pages: dict[bytes, list[str]]  # those of theirs that we had not read
    lost_pages: bool  # ours


class Stored(NamedTuple):
    age: float
    sequence: int
    held: Counter[str]
    payload: bytes
    holdings_text: bytes

    @classmethod
    def read(cls, text: bytes, newer_than: "Stored | None") -> "Stored | None":
        age, _, sequence, holdings, payload = text.split(b" ", 4)
        if newer_than and int(sequence) <= newer_than.sequence:
            return None
        pairs = _HOLDING.findall(holdings.decode(errors="replace"))
        held = Counter({name: int(count) for name, count in pairs})
        return cls(float(age) / 1000, int(sequence), held, payload, holdings)

    def round_trip(self) -> float:
        found = _ROUND_TRIP.search(self.holdings_text)
        return int(found[1]) / 1e6 if found else 0.0

    def has_plans(self) -> bool:
        return b",@" in self.holdings_text


class Link:
    def __init__(self, address: Address, gate_name: str, worker: str) -> None:
        self.address = address
        self.worker = worker.encode()
        self.connection = Connection(address)
        # The braces keep all of a gate's keys in one hash slot.
        self.prefix = f"tidegate:{{{gate_name.replace('}', '') or '-'}}}"
        self._rows, self._samples = f"{self.prefix}:rows", f"{self.prefix}:lessons"
        # Channels ignore the database's number.
        self._channel = f"{self.prefix}:{address.options.get('db', 0)}"
        self.sequence = 0
        self._next_batch = b"0-0"
        self._new_primary = False

    def check_permissions(self) -> bool:
        """Whether the user may publish. Any other permission that is missing raises `Denied`."""
        key, self._new_primary = f"{self.prefix}:check", False
        with self.connection.reaching() as client:
            errors = client.eval(_TRY_COMMANDS, 1, key)
        missing = [f"+{command.decode()}" for command, error in errors if _REFUSAL.search(error)]
        if needed := [each for each in missing if each != "+publish"]:
            raise Denied(f"the user lacks {' '.join(needed)}")
        return not missing

    def write(self, write: Write) -> Reply:
        if self._new_primary:
            self.connection.close()
            raise Unreachable("Sentinel has named a new primary")
        self.sequence += 1
        page = write.page
        last_page = f",@{page.number}" if page.number else ""
        holdings = f"{_holdings(write.held)}{last_page},~{self.connection.round_trip * 1e6:.0f}"
        text = f"{write.watching:d} {self.sequence} {holdings} {write.payload}"
        slack = "" if write.slack is None else write.slack
        arguments = [self.worker, text, slack, _holdings(write.others_held), int(write.has_row), int(LEASE * 1000)]
        shares = "".join(f"{line_start(name)}{most}" for name, most in write.tenants_shares.items())
        arguments += [self._channel, int(write.any_class), page.after, page.number, page.text(), shares]
        arguments += [" ".join(map(str, figures)) for figures in write.pages_read.values()]
        streams = [b"%b:plans:%b" % (self.prefix.encode(), worker) for worker in (self.worker, *write.pages_read)]
        granted, had_row, rows, missed, lost_pages = self.connection.run(_WRITE, [self._rows, *streams], arguments)
        pages: dict[bytes, list[str]] = {}
        for worker, lines in missed:
            pages.setdefault(worker, []).append(lines.decode(errors="replace"))
        return Reply(bool(granted), bool(had_row), rows.splitlines(), pages, bool(lost_pages))

    def next_chore_at(self) -> float:
        """Requests wait while the keeper does anything but write, so a distant worker does the rest less often."""
        return time.monotonic() + min(10 * self.connection.round_trip, LEASE / 3)

    def leave(self) -> None:
        self.write(Write(json.dumps([0.0, IDLE_ROW]), Counter(), False, Counter(), None, False))
        self.connection.run(_LEAVE, [self._rows, f"{self.prefix}:queues"], [self.worker])

    def swap_samples(self, ours: list[bytes]) -> list[bytes]:
        arguments = [self.worker, b"\n".join(ours), self._next_batch, _SAMPLE_BATCHES, _KEEP_SAMPLES * 1000]
        theirs = []
        for batch, (worker, lines) in self.connection.run(_SWAP_SAMPLES, [self._samples], arguments):
            milliseconds, _, number = batch.partition(b"-")
            self._next_batch = b"%b-%d" % (milliseconds, int(number) + 1)
            if worker != self.worker:
                theirs += lines.splitlines()
        return theirs

    def listen(self, closing: Callable[[], bool]) -> Iterator[bytes | None]:
        """The rows that workers write while any is watching, after a None for each new subscription.

        It ends when the keeper has had to connect again, since that may have led to another server.
        """
        connection, closings = Connection(self.address), self.connection.closings
        with connection.reaching() as client:
            if self.address.kind == "cluster":
                client = client.get_redis_connection(client.get_node_from_key(self._rows))
            channel = client.pubsub()
            channel.subscribe(self._channel)
            heard_at = asked_at = time.monotonic()
            while not closing():
                message = channel.get_message(timeout=HEARTBEAT / 4)
                now = time.monotonic()
                if message:
                    heard_at = now
                    if message["type"] != "pong":
                        yield message["data"] if message["type"] == "message" else None
                elif now - heard_at > LEASE or closings != self.connection.closings:
                    break
                if now - asked_at > HEARTBEAT / 2:
                    asked_at = now
                    if now - heard_at > LEASE / 2:
                        channel.ping()
                    if self.address.kind == "sentinel" and self._primary_has_moved(client.connection_pool):
                        break
        connection.close()

    def _primary_has_moved(self, pool: Any) -> bool:
        """After a planned failover, the old primary takes writes for some seconds more."""
        with suppress(RedisError):  # Redis can serve without its Sentinels
            if pool.sentinel_manager.discover_master(pool.service_name) != pool.master_address:
                self._new_primary = True
        return self._new_primary


def _holdings(held: Counter[str]) -> str:
    return ",".join(f"{name}={count}" for name, count in held.items()) or "-"
