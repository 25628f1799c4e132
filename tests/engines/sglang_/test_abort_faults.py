"""Each fault of the abort paths in real prefill and decode servers, after its control: the same
events without the fault. KV crosses loopback through Mooncake."""

import contextlib
import re

import pytest

from tools.engines.sglang.rig import servers, traffic
from tools.engines.sglang.rig.scenarios import text

FAULTY = {"changes": ["abort_faults:install"]}


def prompt(rid):
    return text(rid, 23)  # so its last page stays out of the radix tree


@contextlib.contextmanager
def under_load(cluster):
    """A request whose other half never comes keeps SGLang from its own check, made when idle."""
    cluster.send("keeper", prompt("keeper"), to=[cluster.prefill])
    cluster.answer("warm-up", prompt("warm-up"))
    yield cluster


@contextlib.contextmanager
def stalled_send(cluster, rid):
    flag = cluster.prefill.folder / "stall"
    flag.write_text(rid)
    try:
        futures = cluster.send(rid, prompt(rid))
        cluster.prefill.says(f"a write stalls for {rid}")
        yield futures
    finally:
        flag.unlink()


def stays_silent(cluster, rid):
    """The next request takes more steps than any check needs."""
    cluster.answer(f"after-{rid}", text(rid, 120))
    assert [report for report in cluster.reports() if rid in report] == []


def report_on(server, rid):
    """The first, and the number of steps between the fault and it."""
    report = server.until(lambda: [text for text in server.reports() if rid in text])[0]
    began, rest = re.search(rf"(?s)step (\d+): fault in {rid}(.*)", server.log).groups()
    spoke = re.search(r"step (\d+): kvpool speaks", rest)
    return report, spoke and int(spoke[1]) - int(began)


@pytest.fixture(scope="module")
def logging_pair(model, tmp_path_factory):
    options = {"model_path": model("attention"), "watch": "log", "prefill": FAULTY}
    with servers.cluster(tmp_path_factory.mktemp("pair"), **options) as pair, under_load(pair):
        yield pair


@pytest.mark.parametrize("fault", ["unretired", "exception"])
def test_a_request_that_is_never_torn_down_is_an_orphan_within_three_steps(logging_pair, fault):
    pair, control, victim = logging_pair, f"{fault}/control", f"{fault}/victim"
    pair.send(control, prompt(control))[0].result()
    stays_silent(pair, control)

    pair.send(victim, prompt(victim))
    report, steps = report_on(pair.prefill, victim)
    assert report.startswith("OrphanError")
    assert set(re.findall(r'of "(\w+)"', report)) == {"kv", "rows", "metadata"}
    assert steps <= 3
    stays_silent(pair, "keeper")
    assert len([text for text in pair.reports() if victim in text]) == 1


def test_a_grammar_error_that_frees_kv_in_transfer_is_named_at_that_free(logging_pair):
    pair = logging_pair
    with stalled_send(pair, "grammar/control") as futures:
        pass
    futures[0].result()
    stays_silent(pair, "grammar/control")

    with stalled_send(pair, "grammar/victim") as futures:
        report, steps = report_on(pair.prefill, "grammar/victim")
    futures[0].result()
    assert steps == 0
    assert re.match(
        r'InFlightError: page \d+ of "kv" was released by "grammar/victim" '
        r'while "send to room \d+" is in flight for "grammar/victim"',
        report,
    )
    assert re.search(r"pinned +prefill.py:\d+ in _send_kv", report)
    assert re.search(r"released +abort_faults.py:\d+ in reject_token", report)


def test_a_finished_request_that_a_pause_left_in_the_running_batch_is_a_zombie(logging_pair):
    pair = logging_pair
    for rid in ("pause/control", "pause/victim"):
        with stalled_send(pair, rid) as futures, pair.prefill.paused("in_place"):
            pair.prefill.says(f"paused during {rid}")
        futures[0].result()
    report, _ = report_on(pair.prefill, "pause/victim")
    assert report.startswith('ZombieError: "pause/victim" has ended')
    stays_silent(pair, "pause/control")
    assert len([text for text in pair.reports() if "Zombie" in text]) == 1


def test_by_default_the_first_of_two_frees_in_transfer_stops_the_server(model, tmp_path):
    with servers.cluster(tmp_path, FAULTY, model_path=model("attention")) as pair, under_load(pair):
        with stalled_send(pair, "grammar-twice/victim"):
            report, _ = report_on(pair.prefill, "grammar-twice/victim")
        assert report.startswith("InFlightError")
        assert pair.prefill.stopped
        assert "AssertionError" not in pair.prefill.log


def test_a_request_that_one_pipeline_stage_drops_is_named_in_that_step(model, tmp_path):
    prefill = FAULTY | {"pp_size": 2}
    with servers.cluster(tmp_path, prefill, model_path=model("attention")) as pair:
        futures = pair.send("stage/control", prompt("stage"), to=[pair.prefill])
        while not futures[0].done():
            pair.abort("stage/control")
        stays_silent(pair, "stage/control")

        pair.send("stage/victim", prompt("stage"))
        report, _ = report_on(pair.prefill, "stage/victim")
    assert report.startswith("RankDivergenceError")
    assert 'pipeline stage 0 has "stage/victim" and stage 1 does not' in report
    assert re.search(r"dropped +abort_faults.py:\d+ in drop", report)


@pytest.fixture(scope="module")
def stock_pair(model, tmp_path_factory):
    """SGLang is unchanged here, but for a wire that can stall, and two timeouts."""
    prefill = {"changes": ["abort_faults:stall_writes"]}
    env = {
        "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": "8",  # in place of 30
        "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "2",  # in place of 5
    }
    options = {"model_path": model("attention"), "watch": "log", "env": env}
    with servers.cluster(tmp_path_factory.mktemp("stock"), prefill, **options) as pair:
        yield pair


def test_a_write_that_outlives_both_timeouts_is_named_on_each_side(stock_pair):
    pair = stock_pair
    with stalled_send(pair, "late/control") as futures:
        pair.abort("late/control")
        futures[-1].result()
    stays_silent(pair, "late/control")

    with stalled_send(pair, "late/victim"):
        pair.abort("late/victim")
        sent, received = (server.until(server.reports)[0] for server in pair.servers)
    pair.answer("after-the-write", prompt("after"))
    freed = r'InFlightError: page \d+ of "kv" was released by "late/victim" while '
    assert re.match(freed + '"send to room', sent)
    assert re.match(freed + '"receive in room', received)
    assert "in _release_failed_transfer_req" in sent
    assert "in _do_release" in received


def test_the_pages_of_a_receive_may_be_freed_once_the_peer_is_dead(stock_pair):
    pair = stock_pair
    with stalled_send(pair, "bereft"):
        pair.prefill.kill()
    (books,) = traffic.books_when_idle(pair.decode)
    assert "Lost connection with prefill" in pair.decode.log
    assert books["holders"] == []
    assert [report for report in pair.decode.reports() if "bereft" in report] == []
