"""Restricted users, Sentinel, Cluster, outages and distance."""

import subprocess
import sys
import traceback
from collections import Counter
from contextlib import ExitStack, closing
from math import inf
from random import random

import pytest
import redis
import redis.asyncio
from hypothesis import given
from hypothesis import strategies as st

from tests.support import redis_fleets as fleets
from tests.support.redis_fleets import SERVICE, Proxy, add_user, ask, hosts, least_acl
from tests.support.redis_server import redis_server, url_of
from tests.support.servers import until
from tidegate import Gate, RequestClass, Tenant
from tidegate._config.settings import Settings
from tidegate._policy.flows import QUEUED, Arrival, Request
from tidegate._policy.rows import FORMAT, Entry
from tidegate._policy.scheduler import Scheduler
from tidegate._stores import redis as redis_store
from tidegate._stores.choice import check_store
from tidegate._stores.redis_link import Link, Write
from tidegate._stores.redis_shares import ServerShares, bequeath, divide, even_share
from tidegate._stores.shared_memory import SharedMemory

from .conftest import Workers

RATED = [RequestClass("chat", rate="1000/hour", per_tenant=5)]


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setattr(redis_store, "_RETRY_EVERY", 0.05)
    monkeypatch.setattr(redis_store, "_REJOINING", 0.3)
    monkeypatch.setattr(redis_store, "HEARTBEAT", 0.2)
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def server(stack):
    return stack.enter_context(redis_server())


@pytest.fixture
def meet(stack):
    def meet(store):
        workers = Workers(store)
        stack.callback(workers.close)
        return workers

    return meet


def until_together(gates):
    def is_together(engine):
        return engine.store.up and engine.store._shares is None and engine.scheduler.peers.workers == len(gates)

    until(lambda: all(is_together(gate._engine) for gate in gates))


def until_listening(server, workers):
    """A Sentinel subscribes too, but has a name. PUBSUB NUMSUB can give a wrong count on Valkey 9.1."""

    def listeners():
        return sum(" name= " in each and " sub=1 " in each for each in ask(server, "CLIENT", "LIST").splitlines())

    until(lambda: listeners() == len(workers.gates))


def until_down(gates):
    until(lambda: not any(gate.snapshot().store_up for gate in gates))


def assert_one_slot_is_shared(workers):
    until_together(workers.gates)
    first, second = workers.gates
    holder = workers.visit(first).runs()
    waiter = workers.queue(second)
    assert waiter.ticket is None
    holder.leave()
    waiter.runs().leave()


def runs_that_start(workers, tries, *class_name, **options):
    """Each worker is asked for so many more slots."""
    visits = [workers.visit(gate, *class_name, wait=False, **options) for gate in workers.gates for _ in range(tries)]
    until(lambda: all(visit.ticket or visit.refusal for visit in visits))
    return sum(visit.ticket is not None for visit in visits)


def test_the_manuals_acl_is_enough(server, meet, caplog):
    workers = meet(f"redis://{add_user(server, least_acl())}{hosts([server])}?protocol=3")
    first, second = workers.start(2, 1, classes=RATED)
    assert_one_slot_is_shared(workers)
    first.configure(concurrency=2)
    until(lambda: second.snapshot().concurrency == 2)
    mailboxes = [gate._engine.store.mailbox for gate in workers.gates]
    until(lambda: mailboxes[0].post_queue(b"[]", 0.0))
    until(mailboxes[1].read_queues)
    assert not caplog.text
    assert [entry for entry in ask(server, "ACL", "LOG") if not entry[7].startswith("client")] == []
    assert all(key.startswith(f"tidegate:{{{workers.name}}}:") for key in ask(server, "KEYS", "*"))


@pytest.mark.parametrize("rules", ["~* +@all", "~* &* +@all -subscribe"])
def test_a_user_without_channels_shares_the_limit_and_is_told(server, meet, caplog, rules):
    workers = meet(f"redis://{add_user(server, rules.split())}{hosts([server])}")
    workers.start(2, 1)
    assert_one_slot_is_shared(workers)
    until(lambda: "&tidegate:*" in caplog.text)


def test_workers_poll_a_server_that_has_no_channels(stack, meet, caplog):
    workers = meet(url_of(stack.enter_context(redis_server("--rename-command", "SUBSCRIBE", ""))))
    workers.start(2, 1)
    until(lambda: "so it polls" in caplog.text)
    assert_one_slot_is_shared(workers)


@pytest.mark.parametrize(("rule", "named"), [("-hset", "+hset"), ("-evalsha", "evalsha"), ("resetkeys", "key")])
def test_a_missing_permission_is_named_and_nothing_runs_until_it_is_granted(server, meet, caplog, rule, named):
    workers = meet(f"redis://{add_user(server, [*least_acl(), rule])}{hosts([server])}")
    until_down(workers.start(2, 1))
    until(lambda: named in caplog.text)
    assert runs_that_start(workers, 1) == 0
    ask(server, "ACL", "SETUSER", "tidegate", *least_acl())
    assert_one_slot_is_shared(workers)


def test_scripts_touch_only_the_keys_that_they_declare(server, meet):
    """Dragonfly refuses any other."""
    with server.connect() as connection, connection.makefile(errors="replace") as monitor:
        connection.sendall(b"MONITOR\r\n")
        assert monitor.readline() == "+OK\n"
        workers = meet(url_of(server))
        workers.start(2, 1, classes=RATED)
        assert_one_slot_is_shared(workers)
        ask(server, "ECHO", "done")
        touched = set()
        while "ECHO" not in (line := monitor.readline()):
            words = line.partition('] "')[2].rstrip('"\n').split('" "')
            if words[0].startswith("EVAL"):
                declared = words[3 : 3 + int(words[2])]
            elif "[0 lua]" in line and words[0].upper() not in ("TIME", "PUBLISH"):
                assert words[1] in declared
                touched.add(words[1].split(":")[2])
    assert touched >= {"rows", "rate", "lessons", "plans"}


def test_workers_rejoin_when_the_primary_turns_read_only_and_its_name_moves(stack, server, meet):
    successor, name = stack.enter_context(redis_server()), stack.enter_context(Proxy(server))
    workers = meet(url_of(name))
    until_together(workers.start(2, 1))
    name.server = successor
    ask(server, "REPLICAOF", "127.0.0.1", successor.port)
    until(lambda: ask(successor, "HLEN", f"tidegate:{{{workers.name}}}:rows") == 2)
    assert_one_slot_is_shared(workers)


def test_workers_follow_sentinel_to_a_new_primary(stack, meet):
    _, replica, [watcher] = stack.enter_context(fleets.sentinels(1))
    workers = meet(f"redis+sentinel://{hosts([watcher])}/{SERVICE}/1")
    workers.start(1, 1)
    workers.store = redis.Sentinel([watcher.address]).master_for(SERVICE, db=1, decode_responses=True)
    workers.start(1, 1)
    assert_one_slot_is_shared(workers)
    ask(watcher, "SENTINEL", "FAILOVER", SERVICE)
    until_listening(replica, workers)
    assert_one_slot_is_shared(workers)


def test_workers_follow_their_keys_through_a_cluster(stack, meet):
    nodes = stack.enter_context(fleets.cluster())
    for node in nodes:
        login = add_user(node, [*least_acl(), "+cluster|slots", "+command", "+info", "+asking"])
    workers = meet(f"redis+cluster://{login}{hosts(nodes)}")
    workers.start(1, 1, classes=RATED)
    with redis.RedisCluster(*nodes[0].address, decode_responses=True) as workers.store:
        workers.start(1, 1, classes=RATED)
    assert_one_slot_is_shared(workers)
    fleets.move_slot(nodes, workers.name)
    assert_one_slot_is_shared(workers)


@pytest.mark.parametrize(("count", "limit", "held"), [(8, 2, 0), (8, 2, 1), (3, 8, 6)])
def test_in_an_outage_the_workers_together_run_the_limit(server, meet, count, limit, held):
    workers = meet(url_of(server))
    gates = workers.start(count, limit)
    until_listening(server, workers)
    until_together(gates)
    for _ in range(held):
        workers.visit(gates[-1]).runs()
    server.stop()
    until_down(gates)
    assert held + runs_that_start(workers, limit) == limit


def test_caps_of_tenants_and_classes_hold_in_an_outage(server, meet):
    workers = meet(url_of(server))
    gates = workers.start(4, 40, classes=[RequestClass("chat", per_tenant=2), RequestClass("batch", concurrency=3)])
    until_listening(server, workers)
    until_together(gates)
    ann = Tenant("ann", concurrency=3)
    for _ in range(2):
        workers.visit(gates[0], "chat", tenant=ann).runs()
        workers.visit(gates[1], "batch").runs()
    server.stop()
    until_down(gates)
    assert runs_that_start(workers, 3, "chat", tenant=ann) == 1
    assert runs_that_start(workers, 3, "chat", tenant="bob") == 2
    assert runs_that_start(workers, 3, "batch") == 1


@given(st.lists(st.integers(0, 20), min_size=1, max_size=9), st.integers(0, 50))
def test_shares_add_up_to_the_limit_and_are_even_unless_holdings_are_not(held, free):
    limit = sum(held) + free
    shares, even = divide(limit, held), [even_share(limit, rank, len(held)) for rank in range(len(held))]
    assert sum(shares) == limit
    assert all(share >= each for share, each in zip(shares, held, strict=True))
    assert divide(limit, list(map(min, held, even))) == even


def test_a_slot_is_kept_for_a_distant_workers_higher_class(stack, server, meet):
    proxy = stack.enter_context(Proxy(server, round_trip=0.25))
    workers, classes = meet(url_of(server)), [RequestClass("high"), RequestClass("low")]
    [near] = workers.start(1, 1, classes=classes)
    workers.store = url_of(proxy)
    [far] = workers.start(1, 1, classes=classes)
    holder = workers.visit(near, "low").runs()
    until_listening(server, workers)
    until_together(workers.gates)
    low, high = workers.queue(near, "low"), workers.queue(far, "high")
    holder.leave()
    until(lambda: low.ticket or high.ticket)
    assert low.ticket is None


@pytest.mark.parametrize(
    ("now_held", "any_class", "granted"), [({"b": 1}, True, True), ({"b": 1}, False, False), ({"b": 2}, True, False)]
)
def test_a_slot_that_has_passed_between_classes_meanwhile_spoils_no_write(server, stack, now_held, any_class, granted):
    near, far = (Link(check_store(url_of(server)).address, "gate", name) for name in ("near", "far"))
    for link in (near, far):
        stack.callback(link.connection.close)
    near.write(Write("", Counter(now_held), False, Counter(), None, False))
    assert far.write(Write("", Counter(a=1), False, Counter(a=1), 0, False, any_class=any_class))[0] == granted


def test_a_start_that_is_heard_of_late_does_not_use_up_the_time_for_the_next_hand_over():
    rules = Settings(1, 600, 10, None, None, [RequestClass("high"), RequestClass("low")], True, True, None).checked()[1]
    scheduler = Scheduler(rules, random)
    low = Request(Arrival(scheduler.pool.classes[1].any_route, None, 10.0, inf))

    def hear(now, held, served_at):
        row = (FORMAT, True, [Entry("high", "*", None, held, served_at, 0.0, 0.0, waiting=1)])
        scheduler.peers.absorb("far", row, now)
        scheduler.dispatch(now)

    hear(10.0, held=0, served_at=0.0)
    scheduler.arrive(low, 10.0)
    hear(10.05, held=1, served_at=9.95)
    hear(15.0, held=0, served_at=9.95)
    assert low.state == QUEUED


def test_a_worker_that_starts_in_an_outage_only_succeeds_one_that_has_ended(tmp_path, monkeypatch, stack):
    monkeypatch.setenv("TIDEGATE_DIR", str(tmp_path))
    first, second, late = (stack.enter_context(closing(SharedMemory("named-test", "gate"))) for _ in range(3))
    assert [ServerShares(each).of_limit(2) for each in (first, second, late)] == [1, 1, 0]
    bequeath(first, 5)
    bequeath(second, 3)
    shares = ServerShares(late)
    assert shares.of_limit(8) == 0
    second.close()
    late.clear_dead_workers()
    assert shares.of_limit(8) == 3
    assert ServerShares(stack.enter_context(closing(SharedMemory("named-test", "gate")))).of_limit(8) == 0


def test_a_system_without_file_locks_or_poll_uses_redis(server):
    program = f"""
import select, sys
import redis, tidegate
from tidegate._stores import servers
sys.platform, sys.modules["fcntl"], servers._master = "win32", None, 1
del select.poll
gate = tidegate.Gate(1, store="{url_of(server)}")
with gate.slot():
    print(gate.snapshot().scope, gate.snapshot().store_up)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == [url_of(server), "True"], result.stderr


@pytest.mark.parametrize(
    ("store", "scope"),
    [
        (" Rediss+Sentinel://u:secret@a, b:1/main/2/?sentinel_password=secret", "rediss+sentinel://a:26379,b:1/main/2"),
        ("valkey+cluster://:secret@a,[::1]:7000/", "redis+cluster://a:6379,[::1]:7000"),
        (redis.Redis("a", password="secret", ssl=True), "rediss://a:6379/0"),
    ],
)
def test_an_address_is_shown_without_its_password(store, scope):
    assert Gate(1, store=store)._engine.choice.scope == scope


@pytest.mark.parametrize(
    "store",
    [
        *("redis+sentinel://:secret@a", "redis+cluster://:secret@a/1", "redis+cluster://:secret@a,"),
        *(redis.asyncio.Redis(), redis.Sentinel([]), redis.Sentinel([]).slave_for("main")),
    ],
)
def test_an_address_that_cannot_work_fails_at_start_up(store):
    with pytest.raises((TypeError, ValueError), match="store=") as raised:
        Gate(1, store=store)
    assert "cret" not in "".join(traceback.format_exception(raised.value))


def test_a_busy_worker_takes_slots_ahead_and_gives_them_up_when_another_waits(server, meet, monkeypatch):
    workers = meet(url_of(server))
    a, b = workers.start(2, 8)
    until(lambda: a._engine.store._seen and b._engine.store._seen)
    monkeypatch.setattr(redis_store, "TICK", 60)
    monkeypatch.setattr(redis_store, "HEARTBEAT", 5)
    for _ in range(5):
        workers.visit(a).runs().leave()
    monkeypatch.setattr(a._engine.store._link, "write", None)  # so a round trip would fail
    for _ in range(20):
        workers.visit(a).runs().leave()
    monkeypatch.undo()
    for _ in range(8):
        workers.visit(b).runs()
    workers.visit(a, wait=False).refused()
