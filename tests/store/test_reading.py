"""Loading and listing."""

import os
import shutil
import time
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

import leviath_persistence as lp
from leviath_persistence.store.disk import signatures
from support import (
    INTERRUPTED_ERROR,
    NOW,
    RECORDED_STORE,
    create_agent,
    make_snapshot,
    posix_only,
    reopen_store,
    rewrite_meta,
    save_agent,
)


def get_run_ids(listing):
    return [run.run_id for run in listing.runs]


@pytest.fixture
def old_file_times(monkeypatch):
    """Treat every file as old enough to have a non-racy signature."""
    monkeypatch.setattr(time, "time_ns", lambda: 2**62)


def test_missing_data_raises_specific_error(recorded):
    (recorded.root / "complete/final_output").unlink()
    (recorded.root / "newer").mkdir()
    (recorded.root / "newer/run.lvr").write_bytes(b"LVR2...")
    (recorded.root / "unborn").mkdir()
    (recorded.root / "running/context.json").unlink()
    assert recorded.load_answer("running") is None and recorded.load("running").context is None
    assert recorded.load_answer("webhook") == "Told."
    for run_id, error in {
        "nobody": lp.RunNotFound,
        "unborn": lp.RunNotFound,
        "complete": lp.AnswerMissing,
        "newer": lp.UnsupportedFormat,
    }.items():
        for read in (recorded.load, recorded.load_answer):
            with pytest.raises(error):
                read(run_id)
    with pytest.raises(lp.BlobNotFound):
        recorded.read_blob("running", "0" * 64)


@posix_only
def test_store_reads_nothing_outside_root(recorded):
    (recorded.root / "link").symlink_to(RECORDED_STORE.root / "complete")
    (recorded.root / "webhook/final_output").unlink()
    (recorded.root / "webhook/final_output").symlink_to(
        RECORDED_STORE.root / "webhook/final_output"
    )
    for run_id in ("link", "webhook"):
        with pytest.raises(lp.StorageError, match="symbolic link"):
            recorded.load(run_id)
    with pytest.raises(lp.InvalidRunId):
        recorded.load("../runs/complete")
    with pytest.raises(lp.InvalidArgument):
        recorded.read_blob("complete", "../meta.json")


def test_load_rejects_file_over_size_limit(recorded):
    os.truncate(recorded.root / "long/context.json", 256 * 2**20 + 1)
    with pytest.raises(lp.FileTooLarge, match=r"context\.json"):
        recorded.load("long")
    with pytest.raises(lp.FileTooLarge):
        reopen_store(recorded, max_file_bytes=1000).load_meta("long")


@posix_only
def test_listing_continues_past_unreadable_runs(recorded):
    root = recorded.root
    (root / "error/meta.json").write_text("{")
    (root / "long/context.json").write_text("never read")
    (root / "paused/meta.json").unlink()
    os.mkfifo(root / "paused/meta.json")
    (root / "running/meta.json").rename(root / "running/run.lvr")
    (root / "webhook/meta.json").unlink()
    (root / "webhook/run.lvr").write_bytes(b"LVR2")
    (root / "link").symlink_to(root / "long")
    (root / ".DS_Store").touch()
    (root / "lost+found").mkdir()
    listing = recorded.list_runs()
    assert len(listing.runs) == 22
    assert {str(path.relative_to(root)): type(cause) for path, cause in listing.problems} == {
        "error/meta.json": lp.InvalidDocument,
        "link/meta.json": lp.StorageError,
        "paused/meta.json": lp.StorageError,
        "webhook": lp.UnsupportedFormat,
    }


def test_list_runs_applies_filters(recorded):
    def list_ids(**filters):
        return set(get_run_ids(recorded.list_runs(**filters)))

    assert list_ids(status="paused") == {"paused", "out-of-credits"}
    assert list_ids(status=["error", lp.RunStatus.CANCELLED]) == {"error", "cancelled"}
    assert list_ids(agent="fixer") == {"complete", "taint-tracked"}
    assert list_ids(parent="fan-out") == {"fan-out-child-1", "fan-out-child-2"}
    assert list_ids(started_since=1798870251) == {"waiting-taint-gate"}
    assert list_ids(labels={"team": "billing"}) == {"webhook"}
    assert list_ids(needs_person=True, status="paused") == {"out-of-credits"}
    assert list_ids(idle_for=100, now_secs=1798870304) == {"running"}
    rewrite_meta(recorded, "running", status="error", error=INTERRUPTED_ERROR)
    assert list_ids(idle_for=100, now_secs=1798870304) == {"running"}
    with pytest.raises(lp.InvalidArgument, match="runing"):
        list_ids(status="runing")


def test_pagination_is_stable_during_creation_and_deletion(recorded):
    everything = recorded.list_runs()
    starts = [run.started_at for run in everything.runs]
    assert starts == sorted(starts, reverse=True)
    seen, cursor = [], None
    while (page := recorded.list_runs(limit=4, after=cursor)).next_cursor:
        seen, cursor = seen + get_run_ids(page), page.next_cursor
        recorded.save(make_snapshot(f"new-{len(seen)}", NOW))
        shutil.rmtree(recorded.root / seen[-1])
    assert seen + get_run_ids(page) == get_run_ids(everything)
    with pytest.raises(lp.InvalidArgument):
        recorded.list_runs(after="page 2")


def test_missing_root_lists_no_runs(store):
    assert store.list_runs() == lp.RunListing([], []) and not store.root.exists()


def test_scan_detects_rewrite_within_one_clock_tick(store, monkeypatch):
    store.save(make_snapshot(iteration=1))
    (store.root / "run/run.lvr").unlink()
    path = store.root / "run/meta.json"
    tick = path.stat().st_mtime_ns
    monkeypatch.setattr(time, "time_ns", lambda: tick)
    monkeypatch.setattr(
        signatures, "get_change_signature", lambda status: (tick, status.st_size, status.st_ino)
    )
    assert store.list_runs().runs[0].iteration == 1
    path.write_bytes(path.read_bytes().replace(b'"iteration": 1', b'"iteration": 2'))
    assert store.list_runs().runs[0].iteration == 2


def test_scan_reuses_only_unchanged_runs(recorded, old_file_times):
    before = recorded.scan().runs
    deleted = weakref.ref(before.pop("long"))
    shutil.rmtree(recorded.root / "long")
    rewrite_meta(recorded, "paused", title="New")
    recorded.save(make_snapshot())
    os.utime(recorded.root, (1, 1))  # The clock may not have advanced since the first scan.
    after = recorded.scan().runs
    assert [name for name in after if after[name] is not before.get(name)] == ["run", "paused"]
    assert after["paused"].title == "New" and deleted() is None


CHANGES = ["write", "write", "write", "damage", "empty", "delete", *["link"] * (os.name == "posix")]


@pytest.mark.slow
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(CHANGES), st.sampled_from("abcd"), st.integers(1, 3)),
        min_size=8,
        max_size=20,
    )
)
def test_incremental_scan_matches_fresh_scan(tmp_path_factory, old_file_times, steps):
    store = lp.RunStore(tmp_path_factory.mktemp("runs"))
    for number, (change, name, started_at) in enumerate(steps):
        directory = store.root / name
        if directory.is_symlink():
            directory.unlink()
        directory.mkdir(exist_ok=True)
        if change in ("write", "damage"):
            data = lp.dump_meta(make_snapshot(name, started_at, iteration=number).meta)
            (directory / "meta.json").write_bytes(data if change == "write" else data[:-1])
            os.utime(directory / "meta.json", (number, number))
        elif change == "empty":
            (directory / "meta.json").unlink(missing_ok=True)
        else:
            moved = directory.rename(tmp_path_factory.mktemp("away") / name)
            if change == "link":
                directory.symlink_to(moved)
        os.utime(store.root, (number, number))
        used, new = store.scan(), reopen_store(store).scan()
        assert list(used.runs.items()) == list(new.runs.items())
        assert list(map(str, used.problems)) == list(map(str, new.problems))
        used.runs.clear()


@pytest.mark.both_stores
def test_listing_by_activity_supports_pagination(store):
    agents = {name: create_agent(name, NOW + n) for n, name in enumerate("abc")}
    agents["a"].record_call(NOW + 10, "acme", "big", 1)
    for agent in agents.values():
        save_agent(store, agent, NOW + 10)
    save_agent(store, agents["b"], NOW + 99)  # A heartbeat.
    first = store.list_runs(order="activity", limit=2)
    rest = store.list_runs(order="activity", after=first.next_cursor)
    assert (get_run_ids(first), get_run_ids(rest), get_run_ids(store.list_runs())) == (
        ["a", "c"],
        ["b"],
        ["c", "b", "a"],
    )
    with pytest.raises(lp.InvalidArgument, match="order"):
        store.list_runs(order="updated")
