"""Planning of a commit: the transactions to append to a run's journal."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from leviath_persistence.codec.dump import dump_views
from leviath_persistence.codec.load import ANSWER_FILE
from leviath_persistence.commit.answers import check_answer_size
from leviath_persistence.commit.commit_cache import CachedCommit
from leviath_persistence.commit.stored_run import StoredRun
from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.core.change_tracking.lineage import NULL_SNAPSHOT_ID, SnapshotId
from leviath_persistence.core.snapshot import Snapshot, fill_missing_parts, get_events, get_lineage
from leviath_persistence.errors import InvalidDocument
from leviath_persistence.journal.commit_records import compute_short_id, compute_view_checksums
from leviath_persistence.journal.transaction_events import (
    RecordedEvents,
    TransactionEvents,
    read_recorded_events,
    select_unrecorded_events,
)
from leviath_persistence.journal.writer import JournalEnd, Transaction, encode_transaction
from leviath_persistence.models.base import copy_without_validation
from leviath_persistence.models.generated import RunStatus, Seal

_KEYS_CHANGED_BY_CANCEL = (
    "status",
    "error",
    "waiting_on",
    "active",
    "updated_at",
    "last_progress_at",
)


class EncodedSnapshot(NamedTuple):
    snapshot: Snapshot
    files: dict[str, bytes]
    checksums: dict[str, int]

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> "EncodedSnapshot":
        files = dump_views(snapshot)
        return cls(snapshot, files, compute_view_checksums(files))


class CommitPlan(NamedTuple):
    transaction: Transaction
    """The last transaction of the group."""
    records: bytes
    """The bytes to append to the journal. Empty for a heartbeat."""
    previous_state: Snapshot | None
    is_from_cache: bool


def plan_commit(
    run: StoredRun, group: Iterable[EncodedSnapshot], cached_commit: CachedCommit | None
) -> CommitPlan:
    """Plan one append for `group`, in which each snapshot descends from the previous one.

    `cached_commit` must be the run's last commit, or None.
    """
    snapshots = iter(group)
    first = next(snapshots)
    old = cached_commit.snapshot if cached_commit else _read_previous_state(run, first.snapshot)
    encoder = _GroupEncoder(run, old, find_recorded_events(run, first.snapshot, cached_commit))
    for new in chain([first], snapshots):
        transaction = encoder.add(new)
    return CommitPlan(transaction, b"".join(encoder.chunks), old, cached_commit is not None)


class _GroupEncoder:
    """Encodes consecutive snapshots as the transactions of one append."""

    def __init__(self, run: StoredRun, state: Snapshot | None, recorded: RecordedEvents) -> None:
        self.chunks: list[bytes] = []
        self._run = run
        self._state = state
        self._recorded = recorded
        self._last_commit_record = (
            run.stored_state.last_commit.commit_record if run.stored_state.last_commit else None
        )
        self._end: JournalEnd | None = None

    def add(self, new: EncodedSnapshot) -> Transaction:
        last = self._last_commit_record
        new = _complete_snapshot(new, self._state)
        snapshot_id = _get_committed_snapshot_id(new.snapshot, last)
        events = self._select_events(new.snapshot)
        if last and _is_heartbeat(new, snapshot_id, events, last):
            return Transaction(last.id, snapshot_id, *new, events)

        commit_id = compute_short_id(last.id if last else None, *snapshot_id, new.checksums)
        only_cancels = _is_cancel_only(self._state, new.snapshot)
        transaction = Transaction(
            commit_id, snapshot_id, *new, events, only_cancels, self._end is not None
        )
        end = self._end or self._find_journal_end()
        # Leviath resumes a run with a blueprint from its journal, and cannot read a splice.
        may_splice = not (new.snapshot.meta.agent_path or self._run.source.has_blueprint_file())
        records, self._end = encode_transaction(
            transaction, end, self._run.max_file_bytes, may_splice=may_splice
        )
        self.chunks.append(records)
        self._state = new.snapshot
        self._last_commit_record = self._end.commit_record
        self._recorded = self._recorded._replace(last_number=events.last_event)
        return transaction

    def _select_events(self, snapshot: Snapshot) -> TransactionEvents:
        events = get_events(snapshot)
        if events is None:
            return TransactionEvents()
        selected = select_unrecorded_events(events, self._recorded)
        if snapshot.context is not events.context:  # The caller has replaced the window.
            return selected._replace(new_entries=None, edited_entries={})
        if self._last_commit_record:
            return selected
        if self._run.stored_state.has_run:  # The history is lost, so its entries are unknown.
            return selected._replace(new_entries=None)
        return selected._replace(edited_entries={})  # A new journal has no earlier revision.

    def _find_journal_end(self) -> JournalEnd:
        run = self._run
        last_commit = run.stored_state.last_commit
        end = JournalEnd(run.stored_state.journal_end, self._state)
        if last_commit:
            is_valid = run.is_commit_valid(last_commit)
            return end._replace(commit_record=last_commit.commit_record) if is_valid else end
        if self._state:
            # The run has views but no commit, so start its history with their state.
            records, end = encode_transaction(
                _build_initial_transaction(run.stored_state, self._state), end, run.max_file_bytes
            )
            self.chunks.append(records)
        return end


def _is_heartbeat(
    new: EncodedSnapshot, snapshot_id: SnapshotId, events: TransactionEvents, last: Seal
) -> bool:
    """A new writer's first save is never a heartbeat, because it must take ownership of the run."""
    is_same_writer = snapshot_id.writer in (NULL_SNAPSHOT_ID.writer, last.writer)
    return is_same_writer and not events.event_ids and new.checksums == last.views


def _read_previous_state(run: StoredRun, new: Snapshot) -> Snapshot | None:
    """Return the stored snapshot. Only a complete `new` snapshot can replace a corrupt run."""
    if not run.stored_state.has_run:
        return None
    try:
        return run.build_snapshot()
    except InvalidDocument:
        if new.context is None or not new.stages:
            raise
        return None


def _complete_snapshot(new: EncodedSnapshot, old: Snapshot | None) -> EncodedSnapshot:
    complete_snapshot = fill_missing_parts(old, new.snapshot) if old else new.snapshot
    if complete_snapshot is not new.snapshot:
        new = EncodedSnapshot.from_snapshot(complete_snapshot)
    answer = new.files.get(ANSWER_FILE)
    check_answer_size(complete_snapshot.meta, None if answer is None else len(answer))
    return new


def _get_committed_snapshot_id(snapshot: Snapshot, last: Seal | None) -> SnapshotId:
    """After `take_over`, an older snapshot takes the number of the commit that it replaces."""
    snapshot_id = get_lineage(snapshot).snapshot_id
    if last and last.writer == snapshot_id.writer:
        return snapshot_id._replace(number=max(snapshot_id.number, last.number))
    return snapshot_id


def find_recorded_events(
    run: StoredRun, snapshot: Snapshot, cached_commit: CachedCommit | None
) -> RecordedEvents:
    """Return which events of the snapshot's agent the run's journal has."""
    last = run.stored_state.last_commit
    if last is None:
        return RecordedEvents()
    assert run.frames
    lineage = get_lineage(snapshot)
    if (
        cached_commit
        and cached_commit.last_event is not None
        and lineage.includes(last.snapshot_id)
    ):
        return RecordedEvents(cached_commit.last_event)
    return read_recorded_events(run.frames, last, lineage)


def _is_cancel_only(old: Snapshot | None, new: Snapshot) -> bool:
    if old is None or new.meta.status is not RunStatus.CANCELLED:
        return False
    old_values = {key: getattr(old.meta, key) for key in _KEYS_CHANGED_BY_CANCEL}
    flags = copy_without_validation(new.meta.flags, empty_output=old.meta.flags.empty_output)
    is_same_meta = copy_without_validation(new.meta, flags=flags, **old_values) == old.meta
    return is_same_meta and new.context == old.context and new.answer == old.answer


def _build_initial_transaction(stored_state: StoredRunState, state: Snapshot) -> Transaction:
    """Use the content hash as the commit id, so that already loaded agents descend from it."""
    files = dump_views(state)
    checksums = {name: stored_state.views[name].checksum for name in files}
    return Transaction(stored_state.state_id, NULL_SNAPSHOT_ID, state, files, checksums)
