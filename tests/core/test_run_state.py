"""Values derived from a run's meta."""

import pytest

import leviath_persistence as lp
from support import INTERRUPTED_ERROR, NOW, RECORDED_STORE, RUNS, build_meta, make_snapshot

OLD = lp.RunStore(RUNS / "0.1.2")


@pytest.mark.parametrize(
    ("meta", "stopped", "person"),
    [
        (RECORDED_STORE.load_meta("running"), False, False),
        (RECORDED_STORE.load_meta("paused"), False, False),
        (RECORDED_STORE.load_meta("waiting-workers"), False, False),
        (RECORDED_STORE.load_meta("waiting-approval"), False, True),
        (RECORDED_STORE.load_meta("out-of-credits"), False, True),
        (RECORDED_STORE.load_meta("error"), True, False),
        (OLD.load_meta("waiting-approval"), False, None),
        (build_meta(status="cancelled"), True, False),
        (build_meta(status="complete_interactive"), True, False),
        (build_meta(status="error", error=INTERRUPTED_ERROR), False, True),
        (build_meta(status="sleeping", waiting_on=None), False, None),
    ],
)
def test_has_stopped_and_needs_person_match_status(meta, stopped, person):
    assert (lp.has_stopped(meta), lp.needs_person(meta)) == (stopped, person)
    assert lp.was_interrupted(meta) == (meta.error == INTERRUPTED_ERROR)


def test_working_secs_and_idle_secs_match_clock():
    times = {"started_at": 0, "updated_at": 100, "active": {"banked_secs": 3, "since": 90}}
    assert lp.working_secs(build_meta(status="running", **times), 200) == 113
    assert lp.working_secs(build_meta(status="running", **times), 50) == 3
    assert lp.working_secs(build_meta(status="cancelled", **times), 200) == 13
    for progress, secs in (95, 8), (50, 3), (None, 3):
        marked = build_meta(
            status="error", error=INTERRUPTED_ERROR, last_progress_at=progress, **times
        )
        assert lp.working_secs(marked, 200) == secs
    assert lp.working_secs(build_meta(**times | {"active": None}), 200) == 100
    assert lp.idle_secs(build_meta(last_progress_at=0, **times), 200) == 200
    assert lp.idle_secs(build_meta(last_progress_at=None, **times), 200) == 100


def test_entry_text_joins_parts():
    blob = lp.BlobRef(sha256="", mime_type="image/png", size=1, stand_in="[a picture]")
    parts = [lp.Part(mime_type="a/b", body=body) for body in ("", "one\n", "two", "", blob)]
    entry = lp.RegionEntrySnapshot(content=parts, tokens=0)
    assert lp.entry_text(entry) == "one\ntwo\n[a picture]"


def test_total_runs_counts_unknown_costs_separately():
    partly_priced = build_meta(cost_usd=None, cost_priced_usd=0.25, status="error")
    interrupted = build_meta(cost_usd=1, status="error", error=INTERRUPTED_ERROR)
    totals = lp.total_runs(iter([partly_priced, interrupted, OLD.load_meta("complete")]))
    assert (totals.runs, totals.priced_usd, totals.unknown_costs, totals.failed) == (3, 1.25, 2, 1)


def build_run_tree(**parents):
    meta = make_snapshot(now=NOW).meta
    return [meta.model_copy(update={"run_id": r, "parent_run_id": p}) for r, p in parents.items()]


def test_run_tree_handles_cycles_and_missing_parents():
    rows = lp.run_tree(build_run_tree(kid="a", a="b", b="a", orphan="gone", own="own", kid2="a"))
    actual = [(depth, meta.run_id) for depth, meta in rows]
    assert actual == [(0, "a"), (1, "kid"), (1, "b"), (1, "kid2"), (0, "orphan"), (0, "own")]


def test_run_tree_handles_depth_beyond_recursion_limit():
    rows = lp.run_tree(build_run_tree(**{f"r{n}": f"r{n + 1}" for n in range(5000)}))
    assert [row.depth for row in rows] == list(range(5000))
