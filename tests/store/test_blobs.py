"""Which blobs compaction removes, and which a fork copies."""

import pytest

import leviath_persistence as lp
from support import create_agent, run_sql


def send_attachment(store, data):
    with lp.hold(store, "run", start=create_agent) as agent:
        part = store.attach("run", data, "text/plain")
        agent.add_user_message([part])
    return part.body.sha256


def trim_window(store):
    with lp.hold(store, "run", start=create_agent) as agent:
        agent.window.region("conversation").entries.clear()


def list_blobs(store, run_id="run"):
    if isinstance(store, lp.RunStore):
        return {path.read_bytes() for path in (store.root / run_id).glob("blobs/*")}
    return {
        data for (data,) in run_sql(store, "SELECT data FROM blobs WHERE run_id = %s", [run_id])
    }


@pytest.mark.both_stores
def test_compaction_retains_reuploaded_blob(store):
    send_attachment(store, b"doc")
    trim_window(store)
    store.write_blob("run", b"doc")
    send_attachment(store, b"a turn in between")
    store.forget_history("run")
    assert b"doc" in list_blobs(store)


@pytest.mark.both_stores
def test_compaction_removes_blob_that_was_uploaded_and_used_twice(store):
    send_attachment(store, b"doc")
    send_attachment(store, b"doc")
    trim_window(store)
    store.forget_history("run")
    assert list_blobs(store) == set()


@pytest.mark.both_stores
def test_second_compaction_removes_previously_retained_blob(store):
    sha256 = send_attachment(store, b"doc")
    for number in range(5):
        send_attachment(store, b"%d" % number)
    trim_window(store)
    store.write_blob("run", b"doc")
    store.forget_history("run")
    with lp.hold(store, "run") as agent:
        agent.add_user_message(sha256)
    trim_window(store)
    store.forget_history("run")
    assert list_blobs(store) == set()


def test_compaction_finds_hash_across_chunk_boundary(store, monkeypatch):
    sha256 = send_attachment(store, b"doc")
    trim_window(store)
    journal = (store.root / "run/run.lvr").read_bytes()
    assert journal.count(sha256.encode()) == 1
    chunk_bytes = journal.index(sha256.encode()) + 1
    monkeypatch.setattr("leviath_persistence.commit.blob_references._CHUNK_BYTES", chunk_bytes)
    store.forget_history("run")
    assert list_blobs(store) == set()


def test_fork_at_point_copies_only_blobs_of_that_point(store):
    send_attachment(store, b"early")
    send_attachment(store, b"late")
    store.write_blob("run", b"not sent yet")
    assert list_blobs(store, store.fork("run", at=0)) == {b"early"}


def test_fork_omits_history_only_blobs(store):
    send_attachment(store, b"trimmed")
    trim_window(store)
    send_attachment(store, b"present")
    store.write_blob("run", b"not sent yet")
    assert list_blobs(store, store.fork("run")) == {b"present", b"not sent yet"}


@pytest.mark.parametrize("was_a_fork_killed", [False, True])
def test_fork_rejects_id_with_attachments(store, was_a_fork_killed):
    trim_window(store)
    if was_a_fork_killed:
        (store.root / "fork").mkdir()
        (store.root / "fork/.lp-held").touch()
    store.write_blob("fork", b"upload")
    with pytest.raises(lp.RunIdInUse):
        store.fork("run", "fork")
    assert list_blobs(store, "fork") == {b"upload"}


def test_fork_rejects_id_with_log_lines(store):
    trim_window(store)
    store.append_lines("fork", 0, ["early"])
    with pytest.raises(lp.RunIdInUse):
        store.fork("run", "fork")
    assert store.read_lines("fork", 0) == ["early"]
