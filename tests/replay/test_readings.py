"""A trace is read as its publisher meant it, or refused with the flag that settles the doubt."""

import json

import pytest

from kvpool._cli import main


@pytest.fixture
def replay(tmp_path, capsys):
    def replay(rows, *options, status=0):
        path = tmp_path / "trace"
        path.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        assert main(["replay", str(path), "--json", *options]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if out else None, err

    return replay


def row(time, tokens=100, ids=None, **more):
    return {"timestamp": time, "input_length": tokens, "output_length": 4, "hash_ids": ids} | more


@pytest.fixture
def llama(tmp_path):
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": 8,
        "num_attention_heads": 1,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return "--model", str(tmp_path), "--memory", "4MiB", "--device", "cpu"


@pytest.mark.parametrize(
    ("times", "ids", "options", "span"),
    [
        ([0, 60_000], None, ["--time-unit", "ms"], 60),
        ([0, 60_000], [1], [], 60),
        ([7, 7, 7], None, [], 0),
        ([0] * 30 + [3000] * 30, [1], [], 3),  # a slice of Mooncake's
        ([0, 150, 300], [1], [], 0.3),
        ([1_750_000_000.5, 1_750_000_060.5], None, [], 60),
        ([1_750_000_000_000, 1_750_000_000_060], None, [], 0.06),
        ([1_750_000_000 * 10**9, 1_750_000_060 * 10**9], None, [], 60),
        ([0, 60], None, ["--time-unit", "s"], 60),
        ([0, 60.5], None, ["--time-unit", "ms"], 0.0605),
    ],
)
def test_times_are_read_in_the_unit_that_they_show(replay, times, ids, options, span):
    summary, err = replay([row(time, ids=ids) for time in times], *options)
    assert (summary["trace"]["span_seconds"], err) == (span, "")


@pytest.mark.parametrize(
    ("times", "ids"),
    [
        ([0, 60.5], None),
        ([0, 6000.5], [1]),
        (range(61), None),
        (range(0, 210, 10), None),
        (range(0, 600, 60), [1]),
        (range(0, 3000, 300), None),
        (range(0, 36_000, 600), None),
        ([0, 60_000], None),
        ([1_750_000_000, 1_750_060_000], None),
        (range(0, 9_000_000, 3_000_000), [1]),  # Mooncake's, in microseconds
        (range(0, 2_000_000, 20_000), [1]),
    ],
)
def test_times_that_may_be_seconds_or_milliseconds_need_the_flag(replay, times, ids):
    assert "--time-unit" in replay([row(time, ids=ids) for time in times], status=2)[1]


@pytest.mark.parametrize(("size", "hits"), [("1024", 8192), ("512", 4096)])
def test_blocks_are_as_large_as_the_flag_says(replay, llama, size, hits):
    rows = [row(n * 10_000, 4100, [2**64 - 1, -(2**63), -1, -2, n]) for n in range(3)]
    assert replay(rows, *llama, "--block-size", size)[0]["prefix_hit_tokens"] == hits
    assert (
        "684 tokens or up to 1,024: give their number with --block-size"
        in replay(rows, status=2)[1]
    )


def test_the_one_size_of_block_that_fits_every_row_needs_no_flag(replay, llama):
    rows = [
        row(n * 10_000, tokens, [*range(-(-tokens // 48))]) for n, tokens in enumerate([4800, 4801])
    ]
    summary, err = replay(rows, *llama)
    assert (summary["trace"]["block_size"], summary["prefix_hit_tokens"], err) == (48, 4800, "")


def test_ids_that_fit_no_one_size_need_the_flag(replay):
    rows = [row(0, 1024, [1, 2]), row(9000, 9000, [1, 2])]
    assert "line 2: no size of block fits" in replay(rows, status=2)[1]


def test_bailian_has_seconds_small_blocks_and_whole_prompts(replay, llama):
    first = row(0, 70, [0, 1, 2, 3, 4], parent_chat_id=-1)
    summary, err = replay([first, row(120, 100, [0, 1, 2, 3, 5, 6, 7], parent_chat_id=0)], *llama)
    assert (summary["input_tokens"], summary["prefix_hit_tokens"], err) == (170, 64, "")
    assert (summary["trace"]["format"], summary["trace"]["span_seconds"]) == ("Qwen-Bailian", 120)


def test_a_turn_follows_the_prompts_and_outputs_of_its_session(replay, llama):
    turn = {"session_id": "a", "input_length": 100, "output_length": 29}
    rows = [
        turn | {"timestamp": 0},
        row(5, session_id="b"),
        turn | {"delay": 4000},
        turn | {"delay": 1000},
    ]
    assert "--turns whole or --turns new" in replay(rows, status=2)[1]
    summary, _ = replay(rows, *llama, "--turns", "new")
    assert summary["input_tokens"] == 100 + 100 + 229 + 358
    assert summary["prefix_hit_tokens"] == 128 + 256
    assert summary["trace"]["span_seconds"] == 5 + 2 * 29 * 0.02
    hybrid, _ = replay(rows, "--host-cache", "--turns", "new")
    assert (hybrid["prefix_hit_tokens"], hybrid["wrong_bytes"]) == (96 + 224, 0)


def test_a_session_that_outgrows_any_context_is_refused(replay):
    rows = [row(0, 2**24, session_id=1.5), row(9000, session_id=1.5)]
    assert "--turns whole" in replay(rows, "--turns", "new", "--time-unit", "ms", status=2)[1]


@pytest.mark.parametrize(
    ("later_ids", "options", "tokens", "hits"),
    [
        ([1, 2, 3], [], 1024 + 1536, 1024),
        ([4, 5, 6], [], 1024 + 1028 + 1536, 1024),
        ([1, 2, 3], ["--turns", "new"], 1024 + 1028 + 1536, 1024),
        ([4, 5, 6], ["--turns", "whole"], 1024 + 1536, 0),
    ],
)
def test_block_ids_show_whether_a_turn_lists_its_whole_prompt(
    replay, llama, later_ids, options, tokens, hits
):
    later = row(None, 1536, later_ids, session_id="a", delay_ms=30_000)
    summary, _ = replay([row(0.0, 1024, [1, 2], session_id="a"), later], *llama, *options)
    assert (summary["input_tokens"], summary["prefix_hit_tokens"]) == (tokens, hits)
    assert summary["trace"]["span_seconds"] == 30 + 4 * 0.02


def test_a_delay_in_milliseconds_stays_so_under_another_unit(replay):
    rows = [row(5, session_id="a"), row(None, session_id="a", delay_ms=2000)]
    summary, _ = replay(rows, "--time-unit", "s", "--turns", "whole")
    assert summary["trace"]["span_seconds"] == 2 + 4 * 0.02


def test_a_delay_does_not_make_fractional_times_milliseconds(replay):
    rows = [row(0.25, session_id="a"), row(None, session_id="a", delay=2.5)]
    assert "--time-unit" in replay(rows, "--turns", "whole", status=2)[1]


def test_whole_prompts_without_ids_begin_with_the_one_before_unless_they_shrink(replay, llama):
    rows = [row(n * 9000, size, session_id="a") for n, size in enumerate([160, 320, 480, 64, 128])]
    summary, _ = replay(rows, *llama, "--turns", "whole", "--time-unit", "ms")
    assert (summary["input_tokens"], summary["prefix_hit_tokens"]) == (1152, 160 + 320 + 64)


def test_new_turns_need_sessions(replay):
    assert "--turns new needs sessions" in replay([row(0)], "--turns", "new", status=2)[1]


def test_sessions_of_both_kinds_in_one_file_need_the_flag(replay):
    rows = [
        row(n * 1000, 1024, [n // 2, 9] if n < 2 else [n, 9], session_id=n // 2) for n in range(4)
    ]
    assert "--turns" in replay(rows, status=2)[1]


def test_a_turn_that_lists_its_whole_prompt_gets_no_history(replay):
    whole = {"session_id": 1, "context_mode": "message_array_with_responses"}
    rows = [row(0, **whole), row(9000, 300, **whole)]
    assert replay(rows, "--time-unit", "ms")[0]["input_tokens"] == 400


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("ts;in;out;prefix\n10;64;2;[1, 2]\n40;65;2;[1, 2, 3]\n", ["--time-unit", "s"]),
        (
            'ts,in,out,prefix\n2031-03-25 10:00:00,64,2,"[1,2]"\n'
            '2031-03-25 10:00:30,65,2,"[1,2,3]"\n',
            [],
        ),
    ],
)
def test_anyones_log_is_read_by_its_columns(replay, llama, text, options):
    columns = "--columns", "time=ts,input=in,output=out,blocks=prefix", "--block-size", "32"
    summary, _ = replay(text, *llama, *columns, *options)
    assert (summary["trace"]["span_seconds"], summary["prefix_hit_tokens"]) == (30, 64)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("time=ts,input=in,output=out", "--time-unit"),
        ("time=ts,input=in,output=out,blocks=ids", "no row has ids"),
        ("time=ts,input=in,output=out,session=chat", "no row has chat"),
        ("time=ts,input=in", "--columns must be"),
        ("time=ts,input=in,output=in", "each name once"),
    ],
)
def test_a_log_that_leaves_something_open_is_refused(replay, columns, cause):
    assert cause in replay("ts,in,out\n1,2,3\n", "--columns", columns, status=2)[1]
