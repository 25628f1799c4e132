"""Eviction that learns, on traffic of several kinds, against the same cache by recency."""

import collections
import functools
import itertools
import random

import pytest
from rigs.sharing import teach

import kvpool

PAGE = 16
fresh = itertools.count(1000)


def text(pages):
    return [next(fresh)] * (pages * PAGE)


class Server:
    def __init__(self, blocks=600, *, host=0, window=None, states=0, **options):
        self.ledger, self.requests = kvpool.Ledger(strict=False), 0
        self.blocks = kvpool.Blocks(self.ledger, blocks)
        self.pools = [self.blocks.kv_pool("full", page_size=PAGE)]
        self.pools += [self.blocks.kv_pool("near", page_size=PAGE, window=window)] if window else []
        self.pools += [self.blocks.state_pool(f"state {n}") for n in range(states)]
        store = self.blocks.host_store(host) if host else None
        self.cache = kvpool.PrefixCache(*self.pools, host=store, **options)

    def serve(self, ids, salt=None):
        """Returns its hit, in pages."""
        junction = self.cache.probe([*ids, 0], salt=salt).known if len(self.pools) > 1 else 0
        with self.ledger.owner("request") as request:
            leases = self.cache.match(request, [*ids, 0], salt=salt)
            seqs = [lease for lease in leases if isinstance(lease, kvpool.KVLease)]
            hit = leases[0].tokens
            for stop in [junction] * (hit < junction < len(ids)) + [len(ids)]:
                tokens = stop - leases[0].tokens
                self.ledger.extend(leases, tokens)
                self.blocks.take_plan()
                self.ledger.commit(leases, tokens)
                states = [state.fork(request) for state in leases[len(seqs) :]]
                self.cache.insert(seqs, ids[:stop], checkpoint=states, windows="last")
        self.requests += 1
        if self.requests % 200 == 0:
            self.ledger.audit()
        return hit // PAGE

    def hits(self, traffic):
        return sum(map(self.serve, traffic))


def chats(draw, count, live=25, first_returns=0.08):
    """Most prompts never come back, and one that has probably will again."""
    going = []
    for _ in range(count):
        if len(going) > live:
            chat, stays = going.pop(draw.randrange(live)) + text(draw.randint(1, 3)), 0.85
        else:
            chat, stays = text(draw.randint(4, 30)), first_returns
        yield chat
        if draw.random() < stays and len(chat) < 60 * PAGE:
            going.append(chat)


def documents(draw, count, scans=0.0):
    known = [text(draw.randint(4, 30)) for _ in range(200)]
    for document in draw.choices(known, [1 / n for n in range(1, 201)], k=count):
        yield text(draw.randint(4, 30)) if draw.random() < scans else document + text(1)


def questions(draw, count, live=30):
    """Each document is asked about four times."""
    asked = [[text(20), draw.randint(1, 4)] for _ in range(live)]
    for _ in range(count):
        document = draw.choice(asked)
        yield document[0] + text(2)
        document[1] -= 1
        if not document[1]:
            document[:] = text(20), 4


def loop(draw, count, length=50):
    return itertools.islice(itertools.cycle([text(16) for _ in range(length)]), count)


def twice(draw, count):
    """Each comes back exactly once, so that having come back counts against it."""
    waiting = []
    for _ in range(count // 2):
        waiting.append(text(draw.randint(4, 20)))
        yield waiting[-1]
        if len(waiting) > 25:
            yield waiting.pop(draw.randrange(25))


def recent(draw, count):
    """Recency is all there is to know."""
    stack = [text(8) for _ in range(200)]
    for _ in range(count):
        stack.insert(0, stack.pop(min(int(draw.expovariate(1 / 50)), 199)))
        yield stack[0]
        if draw.random() < 0.2:
            stack[0] = text(8)


def changing(draw, count):
    for traffic in documents, twice, documents, chats:
        yield from traffic(draw, count // 4)


def gain(traffic, **options):
    work = list(traffic(random.Random(0), 3000))
    lru, adaptive = (Server(eviction=name, **options).hits(work) for name in ("lru", "adaptive"))
    return adaptive / lru


@pytest.mark.parametrize(
    ("traffic", "least"),
    [
        (chats, 1.5),
        (documents, 1.1),
        (functools.partial(documents, scans=0.6), 1.3),
        (twice, 1.1),
        (changing, 1.05),
        (recent, 0.98),
        (functools.partial(loop, length=30), 1),
    ],
)
def test_it_gains_where_there_is_something_to_learn_and_loses_nowhere(traffic, least):
    assert gain(traffic) >= least


@pytest.mark.parametrize(
    "options",
    [{"blocks": 100, "host": 600}, {"window": 64}, {"states": 2}, {"states": 2, "host": 900}],
    ids=str,
)
def test_it_gains_on_the_host_with_windows_and_with_states(options):
    assert gain(chats, **options) >= 1.3
    assert gain(recent, **options) >= 0.98
    assert gain(questions, **options) >= 1


def test_it_goes_by_recency_while_that_would_hit_more():
    """Prompts that come back at once follow traffic in which hardly any new one did."""
    server, prompts = Server(), [text(12) for _ in range(200)]
    server.hits(chats(random.Random(0), 3000))
    hits = [
        (server.serve(new), server.serve(old))[1]
        for new, old in zip(prompts[20:], prompts, strict=False)
    ]
    assert hits[90:] == [12] * 90


def test_of_a_loop_that_is_too_long_it_keeps_a_part():
    work = list(loop(None, 3000, length=60))
    assert Server(eviction="lru").hits(work) == 0
    assert Server().hits(work) > 0.7 * 600 / 60 * len(work)


def test_it_is_lru_until_it_has_evidence():
    work = list(chats(random.Random(1), 200))
    servers = [Server(300, host=500, states=1, eviction=name) for name in ("lru", "adaptive")]
    for ids in work:
        assert servers[0].serve(ids) == servers[1].serve(ids)
        assert servers[0].blocks.usage() == servers[1].blocks.usage()


def test_ranks_that_make_the_same_calls_evict_the_same_pages():
    work, servers = list(changing(random.Random(2), 2000)), [Server(host=900), Server(host=900)]
    for ids in work:
        servers[0].cache.probe(ids)
        assert servers[0].serve(ids) == servers[1].serve(ids)
    assert servers[0].ledger.digest() == servers[1].ledger.digest()


def test_a_prefix_outlasts_what_extends_it():
    server, draw = Server(), random.Random(3)
    server.hits(chats(draw, 1500))
    chat = text(10)
    for _ in range(5):
        server.serve(chat := chat + text(1))
    server.serve(chat[: 4 * PAGE] + text(30))  # by a request of a kind that seldom comes back
    lengths = []
    for ids in chats(draw, 1500):
        server.serve(ids)
        lengths.append(server.cache.probe(chat).tokens)
    assert lengths == sorted(lengths, reverse=True)
    assert lengths[0] > lengths[-1] == 0


@pytest.mark.parametrize("flood", [functools.partial(loop, length=35), recent])
def test_a_client_who_stops_loses_the_cache(flood):
    server, draw = Server(), random.Random(4)
    server.hits(chats(draw, 1000))
    work = list(flood(draw, 3000))
    server.hits(work)
    assert server.cache.probe(work[-1]).tokens
    server.hits(chats(draw, 1000))
    assert sum(server.cache.probe(ids).tokens for ids in work[-200:]) == 0


def test_a_checkpoint_must_earn_its_bytes():
    """Short and long prompts come back alike, but a short one is mostly its states."""

    def long_hits_for_each_short_one(eviction):
        draw, waiting, hits = random.Random(5), [], {2: 0, 40: 0}
        server = Server(1000, states=16, eviction=eviction)
        for _ in range(1500):
            waiting.append(text(draw.choice([2, 40])))
            server.serve(waiting[-1])
            if len(waiting) > 30:
                ids = waiting.pop(draw.randrange(30))
                hits[len(ids) // PAGE] += bool(server.serve(ids))
        return hits[40] / hits[2]

    assert (
        long_hits_for_each_short_one("lru") < 1.2 < 1.7 < long_hits_for_each_short_one("adaptive")
    )


def test_pages_go_with_the_checkpoint_that_they_need():
    server, work = Server(states=12), list(chats(random.Random(7), 2000))
    server.hits(work)
    turns = collections.Counter(ids[0] for ids in work)
    found = [server.cache.probe([*ids, 0]) for ids in work if turns[ids[0]] == 1]
    assert any(each.tokens for each in found)
    assert sum(each.known > each.tokens for each in found) <= 1  # one may be half evicted


def test_pages_that_are_not_short_outlast_their_checkpoint():
    ledger = kvpool.Ledger(strict=False)
    kv = kvpool.Blocks(ledger, 100).kv_pool("full", page_size=PAGE)
    states = kvpool.Blocks(ledger, 2).state_pool("states")
    cache = kvpool.PrefixCache(kv, states)
    teach(ledger, cache, PAGE)
    for ids in text(5), text(7), text(9):
        with ledger.owner("request") as request:
            seq, state = leases = cache.match(request, ids)
            ledger.extend(leases, len(ids))
            ledger.commit(leases, len(ids))
            cache.insert(seq, ids, checkpoint=state)
    assert kv.usage().cached == 5 + 7 + 9


@pytest.mark.parametrize("forgotten_by", [None, "forget", "clear"])
def test_what_it_remembers_of_evicted_prefixes_follows_forget_and_clear(forgotten_by):
    """A prefix that it knows again outlasts a crowd of new ones."""
    server, draw = Server(), random.Random(6)
    server.hits(chats(draw, 2000))
    chat = text(20)
    for _ in range(4):
        server.serve(chat, salt="tenant")
    with server.ledger.owner("crowd") as crowd:
        server.pools[0].alloc(crowd, 600 * PAGE)
    if forgotten_by:
        server.cache.forget("tenant") if forgotten_by == "forget" else server.cache.clear()
    assert server.serve(chat, salt="tenant") == 0
    server.hits(text(20) for _ in range(40))
    assert bool(server.cache.probe(chat, salt="tenant").tokens) == (forgotten_by is None)


def test_another_policy_is_refused():
    with pytest.raises(ValueError, match='"adaptive" or "lru", got "arc"'):
        Server(eviction="arc")
