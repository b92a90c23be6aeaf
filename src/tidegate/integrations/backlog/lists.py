"""Reads a queue that is made of Redis lists, in one round trip and by Redis's clock."""

from collections.abc import Callable, Sequence
from typing import Any

from .bound import Reading
from .ledger import RedisLedger

# It follows a library's own `head(list, length)`, which gives the id of the next job and what is known of its age.
# Not every head has a timestamp, so KEYS[1] notes when each was first seen. A full Redis may refuse that note.
_READ = """
local time = redis.call('TIME')
local now = string.format('%d.%06d', time[1], time[2])
local answer = {now, 0}
for index = 2, #KEYS do
    local length = redis.call('LLEN', KEYS[index])
    if length > 0 then
        local id, stamped, evidence = head(KEYS[index], length)
        local seen = redis.call('HMGET', KEYS[1], 'id' .. index, 'at' .. index)
        if seen[1] ~= id then
            seen[2] = now
            redis.pcall('HSET', KEYS[1], 'id' .. index, id, 'at' .. index, now)
        end
        answer[2] = answer[2] + length
        table.insert(answer, {stamped and now or seen[2], unpack(evidence)})
    end
end
return answer
"""


class Lists:
    def __init__(
        self, ledger: RedisLedger, keys: Sequence[str], head: str, enqueued_at: Callable[..., float], *arguments: str
    ) -> None:
        """`head` is the Lua function, `arguments` its ARGV, and `enqueued_at` reads its evidence."""
        self.ledger = ledger
        self._script = ledger.client.register_script(head + _READ)
        self._keys = [ledger.key.replace("tidegate:backlog:", "tidegate:heads:", 1), *keys]
        self._enqueued_at = enqueued_at
        self._arguments = arguments

    def read(self) -> Reading:
        answer: list[Any] = self._script(self._keys, self._arguments)
        oldest = now = float(answer[0])
        for seen_at, *evidence in answer[2:]:
            oldest = min(oldest, float(seen_at), self._enqueued_at(*evidence) if evidence else now)
        return Reading(answer[1], now - oldest, now)
