"""Reading Leviath's journals."""

import json
import pickle
import traceback
import tracemalloc
from operator import is_

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

import leviath_persistence as lp
from support import JOURNALS, RECORDED_STORE, SECRET, encode_journal, read_records

EXPECTED = list(map(json.loads, (JOURNALS / "expected.jsonl").read_bytes().splitlines()))
HEADER = {"Header": {"meta": json.loads((RECORDED_STORE.root / "running/meta.json").read_bytes())}}


def load_recorded_journal(name):
    release, run_id = name.split("/")
    return lp.RunStore(JOURNALS / release).load_journal(run_id)


def parse_records(name):
    return read_records(JOURNALS / name / "run.lvr")


def load_from_records(root, data, **options):
    (root / "run").mkdir(exist_ok=True)
    (root / "run/run.lvr").write_bytes(data if isinstance(data, bytes) else encode_journal(data))
    return lp.RunStore(root, **options).load_journal("run")


def test_every_recording_has_its_expected_results():
    names = {path.parent.relative_to(JOURNALS).as_posix() for path in JOURNALS.rglob("run.lvr")}
    assert names == {case["run"] for case in EXPECTED}


@pytest.mark.parametrize("case", EXPECTED, ids=lambda case: case["run"])
def test_recording_replays_as_in_leviath(case):
    journal = load_recorded_journal(case["run"])
    points = list(journal.points())
    assert case["points"] == [
        {
            "at": at,
            "entries": sum(len(region.entries) for region in context.regions),
            "iteration": meta.iteration,
            "stage_name": context.stage_name,
            "status": meta.status,
            "total_tokens": context.total_tokens,
        }
        for at, meta, context in points
    ]
    # Leviath's parser may change the last bit of a float.
    assert [
        [*call, cost and pytest.approx(cost, rel=1e-12)] for *call, cost in case["model_calls"]
    ] == [
        [c.kind, c.stage, c.provider, c.model, c.prompt_tokens, c.completion_tokens, c.cost_usd]
        for c in journal.model_calls
    ]
    pending = journal.pending
    assert case["pending"] == (
        pending and pending.model_dump(mode="json", include={"calls", "response"})
    )
    assert points[-1].context == lp.load_context(
        (JOURNALS / case["run"] / "context.json").read_bytes()
    )
    assert SECRET not in repr((journal, points))


def test_recorded_records_match_schema():
    schema = Draft202012Validator(lp.load_schema("journal"))
    for name in ("0.1.2/restarted", "0.3.10/evicted", "0.6.4/picture", "0.6.4/mid-batch"):
        for record in parse_records(name):
            schema.validate(json.loads(record))
    assert not schema.is_valid({"Progress": {"at": 1}})


def test_load_journal_returns_none_without_journal():
    assert RECORDED_STORE.load_journal("complete") is None
    with pytest.raises(lp.RunNotFound):
        RECORDED_STORE.load_journal("nobody")


@pytest.mark.parametrize("release", ["0.1.2", "0.3.10", "0.6.4"])
def test_evicted_entries_are_in_transcript_and_shared_between_points(release):
    journal = load_recorded_journal(f"{release}/evicted")
    results = [e.kind.tool_call_id for e in journal.transcript() if e.kind.type == "ToolResult"]
    assert results == [f"call_answer_{turn}_0" for turn in range(1, 14)]
    held = [
        e
        for p in journal.points()
        for r in p.context.regions
        if r.name == "conversation"
        for e in r.entries
    ]
    assert len(set(map(id, held))) == len(journal.transcript()) < len(held)


def test_restart_duplicates_no_transcript_entry():
    journal = load_recorded_journal("0.6.4/restarted")
    turns = [lp.entry_text(e) for e in journal.transcript() if e.kind.type == "AssistantTurn"]
    assert turns == ["Looking.", "Doing it.", "Handing in the answer.", "Done."]
    assert [entry.content for entry in journal.transcript("task")] == ["Ship the parcel"]


def build_entries(letters):
    return [{"content": letter, "tokens": 1} for letter in letters]


def build_region(letters, name="conversation"):
    sizes = {"current_tokens": len(letters), "max_tokens": 9}
    return {"name": name, "kind": "sliding_window", **sizes, "entries": build_entries(letters)}


def build_diff(*changes):
    delta = {"stage_name": "s", "total_tokens": 0, "max_tokens": 9, "regions": changes}
    return {"ContextDiff": {"delta": delta, "at": 1}}


def build_append(letters, name="conversation"):
    return {"Append": {"name": name, "entries": build_entries(letters), "current_tokens": 7}}


@pytest.mark.parametrize(
    ("windows", "transcript"),
    [
        ("abc bcd cde", "abcde"),
        ("aba baa aab", "abaab"),
        ("cdAcd cdcd", "cdAcdcd"),
        ("abcd Scde", "abcdSe"),
        ("abcd acde", "abcde"),
        ("kABC DkE", "kABCDkE"),
        ("abc ab", "abc"),
    ],
)
def test_transcript_is_correct_when_window_is_replaced(tmp_path, windows, transcript):
    journal = load_from_records(
        tmp_path, [HEADER, *(build_diff({"Set": build_region(w)}) for w in windows.split())]
    )
    assert "".join(entry.content for entry in journal.transcript()) == transcript


def test_replay_handles_unrecorded_record_kinds(tmp_path):
    context = {
        "stage_name": "t",
        "total_tokens": 1,
        "max_tokens": 9,
        "regions": [build_region("z")],
    }
    journal = load_from_records(
        tmp_path,
        [
            HEADER,
            build_diff(
                {"Set": build_region("a")},
                {"Set": build_region("n", "notes")},
                build_append("x", "nowhere"),
            ),
            {"StatusChanged": {"status": "paused", "at": 1}},
            build_diff(
                build_append("b"), {"Clear": {"name": "notes"}}, {"Clear": {"name": "nowhere"}}
            ),
            *(
                {"FromTheFuture": build_diff(build_append("?"))["ContextDiff"]},
                "AlsoNew",
                {},
                {"N" * 60: 1},
            ),
            build_diff({"Remove": {"name": "notes"}}),
            {"Checkpoint": {**HEADER["Header"], "context": context, "at": 2}},
        ],
    )
    points = list(journal.points())
    assert [
        (
            meta.status,
            [("".join(e.content for e in r.entries), r.current_tokens) for r in context.regions],
        )
        for _, meta, context in points
    ] == [
        ("running", [("a", 1), ("n", 1)]),
        ("paused", [("ab", 7), ("", 0)]),
        ("paused", [("ab", 7)]),
        ("running", [("z", 1)]),
    ]
    assert all(map(is_, points[0].context.regions[0].entries, points[2].context.regions[0].entries))


def test_batch_is_not_pending_once_turn_is_in_window(tmp_path):
    records = parse_records("0.6.4/cancelled")
    committed = next(n for n, record in enumerate(records) if b'"Append"' in record)
    assert (
        load_from_records(tmp_path, records[:committed])
        .pending.calls[0]
        .result.startswith("NOTES.md")
    )
    assert load_from_records(tmp_path, records).pending is None


@pytest.mark.parametrize("start", [b"LVR2\0\1", b"LVR1\0\2", b"{}"])
def test_journal_rejects_other_magic_or_version(tmp_path, start):
    with pytest.raises(lp.UnsupportedFormat):
        load_from_records(tmp_path, start)


def test_journal_ignores_records_appended_after_load(tmp_path):
    data = encode_journal(records := parse_records("0.6.4/mid-batch"))
    journal = load_from_records(
        tmp_path, encode_journal(records[:-1]) + data[len(encode_journal(records[:-1])) :][:20]
    )
    later = load_from_records(tmp_path, data)
    assert [j.pending.calls[0].result is None for j in (journal, later)] == [True, False]


SAMPLES = {
    name: parse_records(name) for name in ("0.6.4/evicted", "0.3.10/restarted", "0.1.2/mid-batch")
}
samples = st.sampled_from(sorted(SAMPLES))


def read_all_parts(journal):
    return list(journal.points()), journal.transcript(), journal.model_calls, journal.pending


@given(samples, st.floats(0, 1), st.sampled_from([0, 0, 5, 5000]))
def test_truncated_journal_yields_complete_prefix(tmp_path_factory, name, share, zeros):
    records, root = SAMPLES[name], tmp_path_factory.mktemp("cut")
    data = encode_journal(records)
    cut = max(int(share * len(data)), 6 if zeros else 0)
    complete_count = max(
        (n for n in range(len(records) + 1) if len(encode_journal(records[:n])) <= cut), default=0
    )
    expected = read_all_parts(load_from_records(root, records[:complete_count]))
    assert read_all_parts(load_from_records(root, data[:cut] + bytes(zeros))) == expected


@settings(max_examples=150)
@given(
    samples,
    st.floats(0, 1),
    st.integers(0, 20) | st.integers(0, 3000),
    st.sampled_from(["flip", "zero", "drop", "add"]),
)
def test_corruption_never_yields_wrong_window(tmp_path_factory, name, share, offset, how):
    records, root = SAMPLES[name], tmp_path_factory.mktemp("damaged")
    index = int(share * (len(records) - 3))
    data = bytearray(encode_journal(records))
    # Flip bits only in the length and tag. Elsewhere, a flip could produce other valid text.
    at = len(encode_journal(records[:index])) + offset % (
        16 if how == "flip" else 8 + len(records[index])
    )
    data[at : at + 1] = {"flip": [data[at] ^ 1], "zero": [0], "drop": [], "add": [data[at], 32]}[
        how
    ]
    true_points, points = list(load_from_records(root, records).points()), []
    try:
        points.extend(load_from_records(root, bytes(data)).points())
    except lp.InvalidDocument:
        assert points == true_points[: len(points)]
    else:
        assert points == true_points


@pytest.mark.parametrize(
    "records",
    [
        [build_diff()],
        [HEADER, build_diff({"Rotate": {"name": "x"}})],
        [HEADER, {"Progress": None}],
        [HEADER, {"Progress": {"at": 1}}],
    ],
)
def test_error_names_step_that_cannot_be_replayed(tmp_path, records):
    with pytest.raises(lp.InvalidDocument, match=r"run\.lvr at byte \d+"):
        list(load_from_records(tmp_path, records).points())


def test_journal_error_contains_no_secret(tmp_path):
    records = [record.replace(b'"pid":0', b'"pid":""') for record in parse_records("0.6.4/webhook")]
    assert SECRET.encode() in records[0]
    with pytest.raises(lp.InvalidDocument, match="/Header/meta/pid") as caught:
        read_all_parts(load_from_records(tmp_path, records))
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_replay_memory_is_bounded_by_window_and_size_limit_is_per_record(tmp_path):
    steps = [build_diff({"Set": build_region([f"{turn:010000}"])}) for turn in range(500)]
    journal = load_from_records(tmp_path, [HEADER, *steps], max_file_bytes=20_000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in journal.points()) == 500 and journal.pending is None
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
    with pytest.raises(lp.FileTooLarge):
        list(load_from_records(tmp_path, [HEADER, *steps], max_file_bytes=5_000).points())


def test_points_share_growing_window_until_read(tmp_path):
    journal = load_from_records(
        tmp_path,
        [
            HEADER,
            build_diff({"Set": build_region("a" * 5000)}),
            *[build_diff(build_append("b"))] * 500,
        ],
    )
    tracemalloc.start()
    try:
        points = list(journal.points())
        # A tuple of entries for each point would take 21 MB.
        assert tracemalloc.get_traced_memory()[0] < 8_000_000
    finally:
        tracemalloc.stop()
    assert [len(p.context.regions[0].entries) for p in points[::-1]] == [*range(5500, 4999, -1)]


def test_point_has_value_semantics():
    first, second, *_ = load_recorded_journal("0.6.4/evicted").points()
    copies = pickle.loads(pickle.dumps(first)), lp.Point(*first), tuple(first)
    assert all(element == first != second and hash(element) == hash(first) for element in copies)
    assert first.context is first[-1] is first.context


def test_retained_points_share_entries(tmp_path):
    texts = [f"{turn:010000}" for turn in range(120)]
    steps = [build_diff({"Set": build_region(texts[turn : turn + 20])}) for turn in range(100)]
    journal = load_from_records(tmp_path, [HEADER, *steps])
    tracemalloc.start()
    try:
        points = list(journal.points())
        # The entries take 1.2 MB, or 20 MB if each step's repeats were copied.
        assert len(points) == 100 and tracemalloc.get_traced_memory()[0] < 3_000_000
    finally:
        tracemalloc.stop()
