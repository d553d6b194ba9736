"""Planning of a journal compaction, which retains a run's current state and its model calls.

Users compact a journal to erase data, so corruption must not prevent it. Unreadable records are
dropped.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

from leviath_persistence.codec.load import (
    ANSWER_FILE,
    CONTEXT,
    CONTEXT_FILE,
    META,
    META_FILE,
    STAGES,
    STAGES_FILE,
)
from leviath_persistence.commit.answers import decode_answer
from leviath_persistence.commit.blob_references import find_history_only_blobs
from leviath_persistence.commit.conflict_rules import OWNED_BY_LEVIATH
from leviath_persistence.commit.plan import EncodedSnapshot
from leviath_persistence.commit.stored_run import StoredRun
from leviath_persistence.core.change_tracking.lineage import NULL_SNAPSHOT_ID
from leviath_persistence.core.snapshot import Snapshot
from leviath_persistence.errors import InvalidDocument
from leviath_persistence.journal.commit_records import iterate_commits_before
from leviath_persistence.journal.frames import FrameReader
from leviath_persistence.journal.reader import read_valid_model_calls
from leviath_persistence.journal.recovery import read_committed_meta
from leviath_persistence.journal.transaction_events import (
    TransactionEvents,
    read_valid_begin_record,
)
from leviath_persistence.journal.writer import JournalEnd, Transaction, encode_transaction
from leviath_persistence.models.generated import RunMeta

T = TypeVar("T")


class Compaction(NamedTuple):
    state: EncodedSnapshot
    journal: bytes
    removed_blobs: set[str]


def plan_compaction(
    run: StoredRun, run_id: str, upload_offsets: Mapping[str, int]
) -> Compaction | None:
    """Return None if the run has no journal."""
    stored_state = run.stored_state
    if stored_state.is_owned_by_leviath:
        raise OWNED_BY_LEVIATH.build_error(run_id)
    if run.frames is None:
        return None
    state = EncodedSnapshot.from_snapshot(_read_current_state(run))
    events = _collect_valid_calls(run.frames, stored_state.journal_end)
    removed_blobs = find_history_only_blobs(upload_offsets, run.frames, state.files.values())

    # Reuse the commit's ids, so that a live writer's snapshots still descend from it.
    last_commit = stored_state.last_commit
    snapshot_id = last_commit.snapshot_id if last_commit else NULL_SNAPSHOT_ID
    transaction = Transaction(stored_state.state_id, snapshot_id, *state, events)
    journal, _ = encode_transaction(transaction, JournalEnd(), run.max_file_bytes)
    return Compaction(state, journal, removed_blobs)


def _read_current_state(run: StoredRun) -> Snapshot:
    """Read the committed state, falling back to the view for a part that cannot be replayed."""

    def read_part(
        name: str, read_committed: Callable[[], T], parse: Callable[[bytes], T]
    ) -> T | None:
        with suppress(InvalidDocument):
            return read_committed()
        view = run.stored_state.views.get(name)
        with suppress(InvalidDocument):
            return parse(view.data) if view else None
        return None

    meta = read_part(META_FILE, lambda: _read_committed_meta(run), META.load) or run.meta
    context = read_part(CONTEXT_FILE, lambda: run.context, CONTEXT.load)
    stages = read_part(STAGES_FILE, lambda: run.stages, STAGES.load)
    answer = read_part(
        ANSWER_FILE, lambda: run.answer, lambda data: decode_answer(data, ANSWER_FILE)
    )
    if answer is None:
        return Snapshot(meta.model_copy(update={"final_output": None}), context, stages)
    return Snapshot(meta, context, stages, answer)


def _read_committed_meta(run: StoredRun) -> RunMeta:
    """Return the meta without Leviath's cancel, so that a live writer can save as cancelled."""
    if run.stored_state.cancel_id:
        assert run.frames and run.stored_state.last_commit
        return read_committed_meta(run.frames, run.stored_state.last_commit)
    return run.meta


def _collect_valid_calls(frames: FrameReader, end: int) -> TransactionEvents:
    """Return the model calls, and all event ids so that a live writer records no event twice."""
    calls = [("InferenceUsage", vars(call)) for call in read_valid_model_calls(frames, end)]
    event_ids: list[str] = []
    last_event = 0
    for commit in reversed(list(iterate_commits_before(frames, end))):
        begin_record = read_valid_begin_record(frames, commit)
        event_ids += begin_record.event_ids if begin_record else ()
        last_event = begin_record.last_event if begin_record else 0
    return TransactionEvents(calls, last_event, event_ids)
