"""Forking and loading runs that Leviath owns."""

import asyncio
import time

import pytest

import leviath_persistence as lp
from leviath_persistence.store.reading import leviath_runs
from support import (
    JOURNALS,
    encode_journal,
    load_agent,
    read_files,
    read_records,
    rewrite_meta,
)


def get_conversation(agent):
    return agent.window.region("conversation").entries


def test_fork_includes_pending_turn(journal_store):
    agent = load_agent(journal_store, journal_store.fork("mid-batch"))
    *earlier, turn, result = get_conversation(agent)
    assert [entry.taint for entry in (*earlier, turn, result)] == ["Internal"] * 2 + ["Private"] * 2
    assert turn.kind.tool_calls[0].arguments == {"content": "once", "path": "charged.txt"}
    assert (turn.content, result.content) == (
        "Doing it.",
        "Successfully wrote 4 bytes to 'charged.txt'",
    )
    assert [call.name for call in agent.pending_tool_calls()] == ["shell"]
    assert (agent.state.status, agent.totals.tool_calls) == ("paused", 3)


def test_fork_of_waiting_run_includes_its_question(journal_store):
    agent = load_agent(journal_store, journal_store.fork("waiting-question"))
    assert agent.state.waiting_on == lp.UserPrompt()
    assert [call.arguments for call in agent.pending_tool_calls()] == [{"prompt": "Which theme?"}]


@pytest.mark.parametrize("arguments", [b"{cut", b"NaN", b"[" * 120 + b"]" * 120])
def test_unparsable_arguments_are_stored_as_text(journal_store, arguments):
    path = journal_store.root / "running/run.lvr"
    records = [
        r.replace(b'"arguments":"{}"', b'"arguments":"%b"' % arguments) for r in read_records(path)
    ]
    path.write_bytes(encode_journal(records))
    turn, _ = get_conversation(load_agent(journal_store, journal_store.fork("running")))
    assert turn.kind.tool_calls[0].arguments == arguments.decode()


def test_corrupt_journal_fails_only_forks_that_need_it(journal_store):
    for run_id in ("mid-batch", "complete"):
        path = journal_store.root / run_id / "run.lvr"
        path.write_bytes(path.read_bytes().replace(b'"delta":{', b'"delta":['))
    with pytest.raises(lp.InvalidDocument):
        journal_store.fork("mid-batch", "fork")
    assert journal_store.load(journal_store.fork("complete", "fork")).answer


def test_truncated_journal_does_not_revert_run(journal_store):
    original = journal_store.load("long")
    path = journal_store.root / "long/run.lvr"
    path.write_bytes(path.read_bytes()[:500_000])
    assert journal_store.load("long") == original
    rewrite_meta(journal_store, "long", status="cancelled")
    assert journal_store.load(journal_store.fork("long")).context == original.context


def test_fork_works_at_each_point(journal_store):
    answer = journal_store.load_answer("complete")
    for index, point in enumerate(journal_store.load_journal("complete").points()):
        fork = journal_store.load(new_id := journal_store.fork("complete", at=index))
        assert fork.context == point.context and fork.meta.iteration == point.meta.iteration
        assert [stage.name for stage in fork.stages if stage.entered] == [point.context.stage_name]
        assert fork.meta.status == ("complete" if index == 9 else "paused")
        assert fork.answer == (answer if point.meta.final_output else None)
        assert not (journal_store.root / new_id / "stages").exists()
    assert journal_store.load_answer(journal_store.fork("complete", at=3)) is None


@pytest.mark.parametrize("at", [10, -1, True, "1"])
def test_fork_rejects_out_of_range_point(journal_store, at):
    with pytest.raises(lp.InvalidArgument, match="is out of range"):
        journal_store.fork("complete", "fork", at=at)
    (journal_store.root / "complete/run.lvr").unlink()
    with pytest.raises(lp.InvalidArgument, match="no journal"):
        journal_store.fork("complete", "fork", at=0)
    assert not (journal_store.root / "fork").exists()


@pytest.fixture
def stopping(journal_store, monkeypatch):
    """The run `complete` just after Leviath wrote its last meta.json.

    Returns the remaining writes.
    """
    directory = journal_store.root / "complete"
    final = read_files(directory)
    earlier = list(journal_store.load_journal("complete").points())[4]
    (directory / "context.json").write_bytes(lp.dump_context(earlier.context))
    (directory / "stages.json").write_bytes(
        final["stages.json"].replace(b'"complete"', b'"active"')
    )
    (directory / "final_output").unlink()
    (directory / "meta.json").write_bytes(final["meta.json"])
    monkeypatch.setattr(leviath_runs, "GRACE_SECS", 600)
    names = "context.json", "final_output", "stages.json"
    return [lambda name=name: (directory / name).write_bytes(final[name]) for name in names]


FINAL = lp.RunStore(JOURNALS / "0.6.4").load("complete")


def test_load_waits_for_remaining_leviath_files(journal_store, stopping, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: stopping.pop(0)())
    assert journal_store.load("complete") == FINAL and not stopping


def test_load_waits_for_answer_of_continuing_run(journal_store, stopping, monkeypatch):
    rewrite_meta(journal_store, "complete", status="running")
    monkeypatch.setattr(time, "sleep", lambda _: stopping.pop(0)())
    assert journal_store.load_answer("complete") == FINAL.answer


def test_wait_for_run_waits_for_remaining_leviath_files(journal_store, stopping):
    async def main():
        for write in stopping:
            with pytest.raises(lp.TimedOut):
                await lp.wait_for_run(journal_store, "complete", timeout_secs=0.05)
            write()
        return await lp.wait_for_run(journal_store, "complete", timeout_secs=60)

    assert asyncio.run(main()).answer == FINAL.answer


def test_window_is_read_from_journal_after_leviath_crash(journal_store, stopping, monkeypatch):
    monkeypatch.setattr(leviath_runs, "GRACE_SECS", 0)
    with pytest.raises(lp.AnswerMissing):
        journal_store.load("complete")
    stopping[1]()
    assert journal_store.load("complete").context == FINAL.context


def test_load_does_not_wait_when_no_file_is_pending(journal_store, monkeypatch):
    monkeypatch.setattr(time, "sleep", None)
    monkeypatch.setattr(leviath_runs, "is_recent", lambda _: True)
    rewrite_meta(journal_store, "running", status="cancelled")
    for store in (journal_store, lp.RunStore(JOURNALS / "0.1.2"), lp.RunStore(JOURNALS / "0.3.10")):
        assert all(store.load(run_id).context for run_id in store.scan().runs)
