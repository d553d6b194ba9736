"""Encoding of a transaction: a begin record, the events, one step and a commit record."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from leviath_persistence.codec.dump import dump_context, to_json
from leviath_persistence.codec.load import CONTEXT_FILE, META_FILE
from leviath_persistence.core.change_tracking.lineage import SnapshotId
from leviath_persistence.core.snapshot import Snapshot
from leviath_persistence.errors import check_size
from leviath_persistence.journal.changes import compute_stage_changes, compute_window_change
from leviath_persistence.journal.commit_records import compute_checksum, encode_commit_frame
from leviath_persistence.journal.frames import PREAMBLE, frame_record, is_too_deep_for_leviath
from leviath_persistence.journal.replay import EMPTY_WINDOW
from leviath_persistence.journal.tail import MACHINE_ID
from leviath_persistence.journal.transaction_events import TransactionEvents
from leviath_persistence.models.base import build_model
from leviath_persistence.models.generated import (
    ContextDelta,
    JournalRecord,
    RunIdentity,
    RunMeta,
    RunStatus,
    Seal,
    SpliceRecord,
)

# Write a checkpoint once the journal since the last one exceeds this multiple of the views' size.
# This bounds both the space for checkpoints and the replay cost of any point.
_CHECKPOINT_FACTOR = 3
_MIN_BYTES_BETWEEN_CHECKPOINTS = 32 * 1024

_NO_EVENTS = TransactionEvents()


@dataclass(frozen=True)
class Transaction:
    """The contents of one transaction."""

    id: str
    snapshot_id: SnapshotId
    snapshot: Snapshot
    files: Mapping[str, bytes]
    """The serialized views of `snapshot`, by file name."""
    checksums: Mapping[str, int]
    events: TransactionEvents = _NO_EVENTS
    only_cancels: bool = False
    is_grouped: bool = False
    """Whether it is appended in one write with the previous transaction."""


class JournalEnd(NamedTuple):
    """The append position of a journal. At offset 0, the transaction creates the journal."""

    offset: int = 0
    state: Snapshot | None = None
    """The run's state at the previous commit."""
    commit_record: Seal | None = None
    """The previous commit record. If it or `state` is None, the next step is a checkpoint."""


class _Step(NamedTuple):
    record: bytes
    skipped_bytes: int
    """The total size of the steps since the last checkpoint that Leviath skips, including this one.
    """


def encode_transaction(
    transaction: Transaction, end: JournalEnd, max_record_bytes: int, *, may_splice: bool = False
) -> tuple[bytes, JournalEnd]:
    """Return the bytes to append at `end`, and the new end of the journal."""
    meta = transaction.snapshot.meta
    meta_json = _remove_indentation(transaction.files[META_FILE])
    header = b""
    if end.offset == 0:
        header = PREAMBLE + _frame_records([_encode_header(meta, meta_json)], max_record_bytes)
    start = end.offset + len(header)

    step = _encode_delta_step(transaction, end, meta_json)
    if end.commit_record and step and (may_splice or not step.skipped_bytes):
        begin_record = _encode_begin_record(transaction, end.state)
        checkpoint_start = end.commit_record.checkpoint_start
    else:
        step = _encode_checkpoint(transaction, meta_json)
        begin_record = _encode_begin_record(transaction, None)
        checkpoint_start = start
    events = _encode_event_records(transaction, end.state.meta if end.state else None)
    records = _frame_records([begin_record, *events, step.record], max_record_bytes)

    commit_record = Seal(
        id=transaction.id,
        writer=transaction.snapshot_id.writer,
        number=transaction.snapshot_id.number,
        start=start,
        checksum=compute_checksum(records),
        views=transaction.checksums,
        checkpoint_start=checkpoint_start,
        skipped_bytes=step.skipped_bytes,
        only_cancels=transaction.only_cancels,
        grouped=transaction.is_grouped,
    )
    data = b"".join([header, records, encode_commit_frame(commit_record)])
    return data, JournalEnd(end.offset + len(data), transaction.snapshot, commit_record)


def _encode_header(meta: RunMeta, meta_json: bytes) -> bytes:
    identity = RunIdentity(
        machine_id=MACHINE_ID, world_id="", run_id=meta.run_id, created_at=meta.started_at
    )
    return _join_record("Header", identity=to_json(identity), meta=meta_json)


def _encode_begin_record(transaction: Transaction, old: Snapshot | None) -> bytes:
    """Encode the ledger and the answer as a delta from `old`, or in full if `old` is None."""
    new = transaction.snapshot
    stages = new.stages or ()
    old_stages = old.stages if old else None
    keys = {
        "stage_count": len(stages),
        "stages": list(compute_stage_changes(old_stages or (), stages)),
        "answer": None if old and old.answer == new.answer else new.answer,
        "new_entries": transaction.events.new_entries,
        "edited_entries": transaction.events.edited_entries,
        "rewound_to": transaction.events.rewound_to,
        "last_event": transaction.events.last_event,
        "event_ids": transaction.events.event_ids,
    }
    return _encode_record("SaveOpening", keys)


def _encode_event_records(transaction: Transaction, old: RunMeta | None) -> Iterator[bytes]:
    new = transaction.snapshot.meta
    at = old.updated_at if old else new.started_at
    status = old.status if old else RunStatus.RUNNING
    for kind, keys in transaction.events.records:
        # A tool result without a timestamp takes that of the previous event.
        at = keys.get("at", at)
        status = keys.get("status", status)
        yield _encode_record(kind, {**keys, "at": at})
    if status != new.status:
        yield _encode_record("StatusChanged", {"status": new.status, "at": new.updated_at})


def _encode_checkpoint(transaction: Transaction, meta_json: bytes) -> _Step:
    window = transaction.files.get(CONTEXT_FILE) or dump_context(EMPTY_WINDOW)
    record = _join_record(
        "Checkpoint", meta=meta_json, context=window, at=_encode_timestamp(transaction)
    )
    return _Step(record, len(record) if is_too_deep_for_leviath(record) else 0)


def _encode_delta_step(transaction: Transaction, end: JournalEnd, meta_json: bytes) -> _Step | None:
    """Encode the window as a delta, or return None if a checkpoint is required."""
    if end.commit_record is None or end.state is None:
        return None
    view_bytes = sum(map(len, transaction.files.values()))
    max_bytes_since_checkpoint = max(
        _CHECKPOINT_FACTOR * view_bytes, _MIN_BYTES_BETWEEN_CHECKPOINTS
    )
    if end.offset - end.commit_record.checkpoint_start > max_bytes_since_checkpoint:
        return None
    change = compute_window_change(
        end.state.context or EMPTY_WINDOW, transaction.snapshot.context or EMPTY_WINDOW
    )
    if change is None:
        return None

    # After skipping a step, Leviath would apply a `Progress` record to a stale window.
    if not change.kept and not end.commit_record.skipped_bytes:
        delta = to_json(build_model(ContextDelta, None, change.delta))
        record = _join_record(
            "Progress", meta=meta_json, delta=delta, at=_encode_timestamp(transaction)
        )
        if not is_too_deep_for_leviath(record):
            return _Step(record, 0)
    splice = build_model(
        SpliceRecord, None, {"meta": transaction.snapshot.meta, **change._asdict(), "at": 0}
    )
    # Insert `meta_json` verbatim, because pydantic's serializer redacts the secrets.
    window_keys = to_json(splice, include={"delta", "kept"})[1:-1]
    record = b'{"SaveSplice":{"meta":%b,%b,"at":%b}}' % (
        meta_json,
        window_keys,
        _encode_timestamp(transaction),
    )
    return _Step(record, end.commit_record.skipped_bytes + len(record))


def _encode_timestamp(transaction: Transaction) -> bytes:
    return b"%d" % transaction.snapshot.meta.updated_at


def _encode_record(kind: str, keys: Mapping[str, Any]) -> bytes:
    return to_json(build_model(JournalRecord, None, {kind: keys}))


def _join_record(kind: str, **values: bytes) -> bytes:
    """Build a record from `values` that are already encoded as JSON."""
    members = b",".join([b'"%b":%b' % (key.encode(), value) for key, value in values.items()])
    return b'{"%b":{%b}}' % (kind.encode(), members)


def _remove_indentation(indented: bytes) -> bytes:
    return b"".join(map(bytes.lstrip, indented.split(b"\n")))


def _frame_records(records: Iterable[bytes], max_record_bytes: int) -> bytes:
    frames = []
    for record in records:
        check_size(len(record), max_record_bytes, "a record of run.lvr")
        frames.append(frame_record(record))
    return b"".join(frames)
