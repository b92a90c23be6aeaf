"""Reads a queue that is made of Redis lists, in one round trip and by Redis's clock."""

from collections.abc import Callable, Sequence
from typing import Any

from .bound import Reading
from .ledger import RedisLedger

# Redis copies a head whole, however large. So what it said holds this long, unless the queue has shrunk.
_FRESH_FOR = 0.05

# It follows a library's own `head(list, length)`, which gives the id of the next job and what is known of its age.
# Not every head has a timestamp, so KEYS[1] notes when each was first seen. A full Redis may refuse that note.
_READ = """
local time = redis.call('TIME')
local now = string.format('%d.%06d', time[1], time[2])
local depth, lengths = 0, {}
for index = 2, #KEYS do
    lengths[index] = redis.call('LLEN', KEYS[index])
    depth = depth + lengths[index]
end
local answer = {now, depth}
if tonumber(now) < tonumber(ARGV[1]) and depth >= tonumber(ARGV[2]) then return answer end
for index = 2, #KEYS do
    if lengths[index] > 0 then
        local id, stamped, evidence = head(KEYS[index], lengths[index])
        local seen = redis.call('HMGET', KEYS[1], 'id' .. index, 'at' .. index)
        if seen[1] ~= id then
            seen[2] = now
            redis.pcall('HSET', KEYS[1], 'id' .. index, id, 'at' .. index, now)
        end
        table.insert(answer, {stamped and now or seen[2], unpack(evidence)})
    end
end
return answer
"""


class Lists:
    def __init__(
        self, ledger: RedisLedger, keys: Sequence[str], head: str, enqueued_at: Callable[..., float], *arguments: str
    ) -> None:
        """`head` is the Lua function, `arguments` its ARGV from 3 on, and `enqueued_at` reads its evidence."""
        self.ledger = ledger
        self._script = ledger.client.register_script(head + _READ)
        self._keys = [ledger.key.replace("tidegate:backlog:", "tidegate:heads:", 1), *keys]
        self._enqueued_at = enqueued_at
        self._arguments = arguments
        self._known = (0.0, 0, 0.0)  # until when, from what depth up, and when the oldest job was enqueued

    def read(self) -> Reading:
        until, least, oldest = self._known
        answer: list[Any] = self._script(self._keys, (until, least, *self._arguments))
        now, depth, heads = float(answer[0]), answer[1], answer[2:]
        if heads or not depth:
            until, oldest = now + _FRESH_FOR if depth else 0.0, now
            for seen_at, *evidence in heads:
                oldest = min(oldest, float(seen_at), self._enqueued_at(*evidence) if evidence else now)
        self._known = (until, depth, oldest)
        return Reading(depth, max(now - oldest, 0.0), now)
