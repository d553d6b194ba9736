"""Selection of the events that a transaction records, so that each is recorded exactly once.

An agent may not know that an event was saved, if a pickled snapshot or a copy of the agent saved
it. Each transaction therefore lists its event ids, and the journal is authoritative.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from itertools import chain
from typing import Any, NamedTuple

from leviath_persistence.core.change_tracking.content_diff import compute_content_digest
from leviath_persistence.core.change_tracking.entry_diff import group_entries_by_region
from leviath_persistence.core.change_tracking.events import (
    EDIT,
    REWIND,
    Event,
    EventId,
    SnapshotEvents,
)
from leviath_persistence.core.change_tracking.lineage import SnapshotLineage
from leviath_persistence.journal.commit_records import Commit, iterate_commits_before
from leviath_persistence.journal.frames import FrameReader
from leviath_persistence.models.generated import OpeningRecord


class TransactionEvents(NamedTuple):
    """The events of a transaction. Every field except `records` is a key of its begin record."""

    records: Sequence[tuple[str, Mapping[str, Any]]] = ()
    """The tag and keys of each event that is written as a separate record."""
    last_event: int = 0
    event_ids: Sequence[str] = ()
    new_entries: Mapping[str, Sequence[int]] | None = None
    edited_entries: Mapping[str, Sequence[int]] = {}
    rewound_to: str | None = None


class RecordedEvents(NamedTuple):
    """The events of one agent that the journal already has."""

    last_number: int = 0
    """The snapshot's committed ancestors have all events up to this sequence number."""
    nonces: Set[str] = frozenset()
    """The nonces of further recorded events, which a copy of the agent may have saved."""

    def is_missing(self, event_id: EventId) -> bool:
        return event_id.number > self.last_number and event_id.nonce not in self.nonces


def read_recorded_events(
    frames: FrameReader, last: Commit, lineage: SnapshotLineage
) -> RecordedEvents:
    """Scan backwards to the latest commit that `lineage` descends from, usually `last`."""
    nonces: set[str] = set()
    for commit in chain([last], iterate_commits_before(frames, last.record_offset)):
        if commit.commit_record.id in lineage.loaded_state_ids:
            break
        begin_record = read_valid_begin_record(frames, commit)
        if begin_record is None:
            continue
        nonces.update(begin_record.event_ids)
        if lineage.includes(commit.snapshot_id):
            return RecordedEvents(begin_record.last_event, nonces)
    return RecordedEvents(0, nonces)


def read_valid_begin_record(frames: FrameReader, commit: Commit) -> OpeningRecord | None:
    if not commit.is_checksum_valid(frames):
        return None
    record = next(frames.parse_records(commit.find_frames(frames, "SaveOpening")), None)
    return record.save_opening if record else None


def select_unrecorded_events(events: SnapshotEvents, recorded: RecordedEvents) -> TransactionEvents:
    unrecorded = [
        event
        for event in events.get_events_after(recorded.last_number)
        if recorded.is_missing(event.id)
    ]
    rewinds = [event.keys["save_id"] for event in unrecorded if event.kind == REWIND]
    event_ids = [event.id.nonce for event in unrecorded]
    new_entries: dict[str, list[int]] = {}
    for insert_id, region, entry_index in _find_new_entries(events, recorded):
        event_ids.append(insert_id.nonce)
        new_entries.setdefault(region, []).append(entry_index)
    return TransactionEvents(
        records=[
            (event.kind, event.keys) for event in unrecorded if event.kind not in (REWIND, EDIT)
        ],
        last_event=events.last_number,
        event_ids=event_ids,
        new_entries=new_entries,
        edited_entries=_find_edited_entries(events, unrecorded),
        rewound_to=rewinds[-1] if rewinds else None,
    )


def has_unrecorded_entries(events: SnapshotEvents, recorded: RecordedEvents) -> bool:
    return bool(_find_new_entries(events, recorded))


def _find_new_entries(
    events: SnapshotEvents, recorded: RecordedEvents
) -> list[tuple[EventId, str, int]]:
    """Return the event id, region and index of each unrecorded entry, in append order."""
    new_entries = []
    for region, insert_ids in events.insert_ids.items():
        for entry_index, insert_id in enumerate(insert_ids):
            if insert_id and recorded.is_missing(insert_id):
                new_entries.append((insert_id, region, entry_index))
    return sorted(new_entries)


def _find_edited_entries(
    events: SnapshotEvents, unrecorded: Sequence[Event]
) -> dict[str, list[int]]:
    """Return the indexes of the entries whose digest matches an edit event, by region name."""
    digests = defaultdict[str, set[bytes]](set)
    for event in unrecorded:
        if event.kind == EDIT:
            digests[event.keys["region"]].add(event.keys["digest"])
    entry_indexes = {}
    for region, entries in group_entries_by_region(events.context).items():
        if region in digests:
            indexed_digests = enumerate(map(compute_content_digest, entries))
            entry_indexes[region] = [
                index for index, digest in indexed_digests if digest in digests[region]
            ]
    return entry_indexes
