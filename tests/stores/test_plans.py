"""A hand-over tells only what has changed, and tenants' caps stay exact for workers that missed some of it."""

from collections import Counter
from contextlib import closing

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from tests.policy.rig import Rig
from tests.support.servers import until
from tidegate import RequestClass
from tidegate._config.settings import Settings
from tidegate._policy import plans
from tidegate._policy.flows import STARTED
from tidegate._policy.rows import MOST_FLOWS, read_row, write_row
from tidegate._stores.choice import check_store
from tidegate._stores.redis_link import Link, Write
from tidegate._stores.redis_shares import Holdings, Shares
from tidegate._stores.shared_memory import SharedMemory

CAPPED = [RequestClass("chat", per_tenant=2)]
ANN = ("chat", 'ann "\n, 1')


class Writer(Rig):
    def __init__(self):
        super().__init__(5000, max_wait=0, classes=CAPPED)
        self.kept = []

    def write(self, *, arrives=True, answered=True):
        row = write_row(self.pool, True, MOST_FLOWS, self.now)
        page = self.pool.journal.page_to_keep()
        if arrives and page.number != page.after:
            self.kept[len(self.kept) if page.after else 0 :] = [page.text()]
        if arrives and answered:
            self.pool.journal.confirm(page)
        return row

    def tell(self, reader):
        reader.scheduler.peers.absorb("writer", self.write(), self.now)
        if transcript := reader.scheduler.peers.plans.get("writer"):
            transcript.catch_up(self.kept)


def reported(rig):
    return +Counter({name: tenant.reported for name, tenant in rig.pool.classes[0].tenants.items()})


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.booleans(), st.sampled_from(range(6))), max_size=30))
def test_counts_are_exact_after_lost_writes_lost_answers_and_missed_rows(steps):
    writer, reader = Writer(), Rig(5000, classes=CAPPED)
    for tenant, starts, fate in [*steps, ("a", True, 0)]:
        if starts:
            writer.arrive(tenant=tenant)
        elif runs := [each for each in writer.having(STARTED) if each.tenant == tenant]:
            writer.finish(runs[0])
        if fate == 0:
            writer.tell(reader)
            assert reported(reader) == Counter(each.tenant for each in writer.having(STARTED))
        elif fate == 1:
            reader.scheduler.peers.absorb("writer", writer.write(answered=False), 0.0)
        elif fate == 2 and writer.pool.journal:
            writer.pool.journal.start_again()
        else:
            writer.write(arrives=fate > 3, answered=fate > 4)
    reader.scheduler.peers.forget("writer")
    assert not reported(reader)


def test_a_hand_over_among_many_tenants_sends_two_lines_and_the_kept_pages_stay_few():
    writer, reader = Writer(), Rig(5000, classes=CAPPED)
    runs = [writer.arrive(tenant=str(number)) for number in range(100)]
    writer.write()
    for number in range(100, 700):
        writer.finish(runs.pop())
        runs.append(writer.arrive(tenant=str(number)))
        assert read_row(writer.write()).plans.lines.count("\n") == 2
    assert "".join(writer.kept).count("\n") <= plans._SPARE_LINES + 2 * len(runs) + 2
    writer.tell(reader)
    assert reported(reader) == Counter(each.tenant for each in runs)


def test_tenants_that_come_and_go_while_no_write_arrives_are_not_remembered():
    writer, reader = Writer(), Rig(5000, classes=CAPPED)
    first = writer.arrive(tenant="first")
    writer.tell(reader)
    writer.finish(first)
    writer.arrive(tenant="last")
    for number in range(2500):
        writer.finish(writer.arrive(tenant=str(number)))
    assert len(writer.pool.journal._changed) < 1100
    for batch in range(5):
        runs = [writer.arrive(tenant=f"{batch}-{number}") for number in range(500)]
        writer.write(arrives=False)
        for run in runs:
            writer.finish(run)
    assert read_row(writer.write(arrives=False)).plans.lines.count("\n") < 1100
    writer.tell(reader)
    assert reported(reader) == {"last": 1}


def test_lines_count_once_their_class_is_known():
    writer, reader = Writer(), Rig(5000, classes=[RequestClass("other")])
    runs = [writer.arrive(tenant=tenant) for tenant in "aab"]
    writer.tell(reader)
    writer.finish(runs[0])
    writer.tell(reader)
    reader.scheduler.configure(Settings(5000, classes=CAPPED).checked()[1], 0.0)
    writer.tell(reader)
    assert reported(reader) == {"a": 1, "b": 1}


@pytest.mark.parametrize("workers", ["host", "redis"], indirect=True)
def test_a_newcomer_learns_of_every_tenants_slots(workers):
    [first] = workers.start(1, 1000, max_wait=0, classes=[RequestClass("chat", per_tenant=1)])
    tenants = [str(number) for number in range(MOST_FLOWS + 8)]
    runs = [workers.visit(first, tenant=tenant).runs() for tenant in tenants]
    runs[-2].leave()
    [late] = workers.start(1, 1000, max_wait=0, classes=[RequestClass("chat", per_tenant=1)])
    assert workers.visit(late, tenant=tenants[-3]).refused().reason == "queue_full"
    known = late._engine.scheduler.pool.classes[0].tenants
    until(lambda: [each in known and known[each].reported for each in tenants[-4:]] == [1, 1, 0, 1])


def test_a_host_gives_the_pages_that_a_worker_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEGATE_DIR", str(tmp_path))
    pages = [plans.Page(0, 1, "\na long line"), plans.Page(1, 12, "\nb"), plans.Page(12, 13), plans.Page(0, 14)]
    texts = [page.text() for page in pages]
    with closing(SharedMemory("named-test", "gate")) as shared:
        for page in pages[:3]:
            shared.keep_page(page)
        assert [shared.read_pages(shared.index, after) for after in (0, 1, 12)] == [texts[:3], texts[1:3], texts[2:3]]
        shared.keep_page(pages[3])
        assert shared.read_pages(shared.index, 12) == texts[3:]


@pytest.fixture
def links(redis_url, request):
    address = check_store(redis_url).address
    near, far = (Link(address, request.node.name, name) for name in ("near", "far"))
    with closing(near.connection), closing(far.connection), redis.Redis.from_url(redis_url) as client:
        yield near, far, client


def keep(link, after, number, held=None):
    lines = "" if held is None else f"{plans.line_start(ANN)}{held}, 1.0, 2, 0.0]"
    return link.write(Write("", Counter(), False, Counter(), None, False, plans.Page(after, number, lines)))


def ask_for_slot(link, share, read):
    return link.write(Write("", Counter(), False, Counter(), 9, False, plans.Page(), {ANN: share}, read))


def test_redis_counts_a_tenants_slots_in_the_pages_that_the_asker_has_not_read(links):
    near, far, client = links
    keep(near, 0, 1, held=1)
    keep(near, 1, 2, held=2)
    keep(near, 2, 3)
    assert not ask_for_slot(far, 9, {}).granted
    for read in ([0, 0], [1, 1], [2, 2], [3, 2]):
        assert [ask_for_slot(far, share, {b"near": read}).granted for share in (1, 2)] == [False, True]
    assert [page.split()[1] for page in ask_for_slot(far, 2, {b"near": [1, 1]}).pages[b"near"]] == ["2", "3"]
    keep(near, 0, 4)
    assert ask_for_slot(far, 0, {b"near": [3, 2]}).granted
    stream = f"{near.prefix}:plans:near"
    assert client.xlen(stream) == 1
    assert client.pttl(stream) > 0


def test_no_capped_tenant_starts_on_pages_that_redis_has_lost(links):
    near, far, client = links
    keep(near, 0, 1, held=2)
    client.delete(f"{near.prefix}:plans:near")
    assert not ask_for_slot(far, 1, {b"near": [0, 0]}).granted
    assert keep(near, 1, 2, held=1).lost_pages


@pytest.mark.parametrize("workers", ["redis"], indirect=True)
def test_a_worker_writes_its_lost_pages_again(workers):
    [gate] = workers.start(1, 10, classes=CAPPED)
    workers.visit(gate, tenant="ann").runs()
    with redis.Redis.from_url(workers.store) as client:
        [stream] = client.keys(f"*{workers.name}*:plans:*")
        client.delete(stream)
        workers.visit(gate, tenant="bob").runs()
        [(_, fields)] = client.xrange(stream)
    assert [line.split(b'"')[3] for line in sorted(fields[b"page"].splitlines()[1:])] == [b"ann", b"bob"]


@pytest.mark.parametrize(("theirs", "share"), [({}, 2), (None, 1)])
def test_a_worker_that_missed_pages_gives_a_tenant_no_more_slots_in_an_outage(theirs, share):
    shares = Shares(b"a", [Holdings({}, {ANN: 1})], {b"b": Holdings({}, theirs)}, exact=True)
    assert shares.of_limit(10) == 5
    assert shares.of_tenant(*ANN, 4) == share
