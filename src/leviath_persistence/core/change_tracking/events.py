"""The events that an agent has produced since its last save.

A snapshot holds only state. The journal also records *events*: model calls, tool results, status
changes, inserted and edited entries, and rewinds. An agent retains its events until they are marked
as saved, and each snapshot carries them.
"""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from leviath_persistence.core.change_tracking.content_diff import (
    compute_content_digest,
    get_content_key,
)
from leviath_persistence.core.change_tracking.entry_diff import (
    Entries,
    find_old_indexes,
    group_entries_by_region,
    sort_by_append_order,
)
from leviath_persistence.core.process import generate_random_id
from leviath_persistence.models.generated import ContextSnapshot, RegionEntrySnapshot

REWIND = "Rewind"
EDIT = "Edit"


class EventId(NamedTuple):
    number: int
    """The event's sequence number, from 1."""
    nonce: str
    """A random value, because a copy of the agent reuses the same sequence numbers."""


@dataclass(slots=True, eq=False)
class Event:
    """Any event except an insert, which is represented by its `EventId` alone."""

    id: EventId
    kind: str
    """`REWIND`, `EDIT`, or the tag of the event's journal record."""
    keys: dict[str, Any]
    is_saved: bool = False

    def __deepcopy__(self, _memo: object) -> "Event":
        return self  # Copies of an agent share each event, so that all observe `is_saved`.


def _get_event_number(event: Event) -> int:
    return event.id.number


InsertEventIds = Mapping[str, tuple[EventId | None, ...]]
"""The id of each entry's insert event, by region name. A loaded entry has None."""


class SnapshotEvents(NamedTuple):
    """A snapshot's view of its agent's `UnsavedEvents`."""

    last_number: int
    shared_events: list[Event]
    """The agent's own list, which may have grown since the snapshot."""
    context: ContextSnapshot | None
    """The window that `insert_ids` describes."""
    insert_ids: InsertEventIds
    last_released: EventId | None
    """The latest event that the snapshot lacks because it had been marked as saved."""

    def get_events_after(self, number: int) -> list[Event]:
        start = bisect_right(self.shared_events, number, key=_get_event_number)
        end = bisect_right(self.shared_events, self.last_number, key=_get_event_number)
        return self.shared_events[start:end]

    def mark_saved(self, events: list[Event]) -> None:
        """Mark those of `events` that this snapshot carries. The next snapshot releases them."""
        saved_ids = {event.id for event in self.get_events_after(0)}
        for event in events:
            if event.id in saved_ids:
                event.is_saved = True

    def merge_older(self, older: "SnapshotEvents") -> "SnapshotEvents":
        """Add the events that only `older` has, because another store has saved them since."""
        if self.last_released in (None, older.last_released):
            return self
        if self.last_released and self.last_released.number > older.last_number:
            return self  # The merged list would still have a gap.
        merged_events = older.get_events_after(0) + self.get_events_after(older.last_number)
        return self._replace(shared_events=merged_events, last_released=older.last_released)


class UnsavedEvents:
    """The unsaved events of one agent."""

    def __init__(
        self, context: ContextSnapshot | None = None, events: SnapshotEvents | None = None
    ) -> None:
        """For a restored agent, `context` and `events` are those of its source snapshot."""
        self.context = context
        """The window as of the last snapshot, load or rewind."""
        self._last_number = events.last_number if events else 0
        self._events = events.get_events_after(0) if events else []
        self._last_released = events.last_released if events else None
        self._insert_ids: InsertEventIds = (
            events.insert_ids if events and events.context is context else {}
        )
        self._appended_entries: list[tuple[RegionEntrySnapshot, str]] = []
        """The entries that the agent has appended since the last snapshot, each with its nonce."""

    @property
    def count(self) -> int:
        """A counter that increases with each recorded event or entry."""
        return self._last_number + len(self._appended_entries)

    def copy(self) -> "UnsavedEvents":
        duplicate = UnsavedEvents()
        vars(duplicate).update(
            vars(self), _events=self._events.copy(), _appended_entries=self._appended_entries.copy()
        )
        return duplicate

    def restart_history(self) -> None:
        """Call when the agent gets another run id, whose journal needs no earlier event."""
        self._release_saved_events()
        self._last_released = None

    def discard_events(self) -> None:
        self._events = []
        self._last_released = None

    def mark_saved(self, snapshot_events: SnapshotEvents) -> None:
        snapshot_events.mark_saved(self._events)
        self._release_saved_events()

    def _release_saved_events(self) -> None:
        saved_events = list(takewhile(lambda event: event.is_saved, self._events))
        if saved_events:
            self._last_released = saved_events[-1].id
            # Create a new list, because queued snapshots share the old one.
            self._events = self._events[len(saved_events) :]

    def record_event(self, kind: str, keys: Mapping[str, Any]) -> None:
        self._events.append(Event(self._create_event_id(generate_random_id()), kind, dict(keys)))

    def record_entry(self, entry: RegionEntrySnapshot) -> None:
        """Record an appended entry. The next snapshot makes it an event, unless it was evicted."""
        self._appended_entries.append((entry, generate_random_id()))

    def record_rewind(self, commit_id: str, context: ContextSnapshot, now_secs: int) -> None:
        self.record_event(REWIND, {"save_id": commit_id, "at": now_secs})
        self.context = context
        self._insert_ids = {}

    def record_timestamp(self, now_secs: int) -> None:
        """Assign `now_secs` to the trailing events that have no timestamp, such as tool results."""
        for event in reversed(self._events):
            if "at" in event.keys:
                return
            event.keys["at"] = now_secs

    def collect_for_snapshot(self, context: ContextSnapshot | None) -> SnapshotEvents:
        """Record the inserts and edits in `context`, and return the events for its snapshot."""
        self._release_saved_events()
        nonces_by_entry_id = {id(entry): nonce for entry, nonce in self._appended_entries}
        old_entries = group_entries_by_region(self.context)
        self._insert_ids = {
            name: self._compute_insert_ids(
                name, old_entries.get(name, ()), entries, nonces_by_entry_id
            )
            for name, entries in group_entries_by_region(context).items()
        }
        self.context = context
        self._appended_entries = []
        return SnapshotEvents(
            self._last_number, self._events, context, self._insert_ids, self._last_released
        )

    def _compute_insert_ids(
        self,
        region: str,
        old_entries: Entries,
        entries: Entries,
        nonces_by_entry_id: dict[int, str],
    ) -> tuple[EventId | None, ...]:
        """Return each entry's insert event id. Consumes the nonces in `nonces_by_entry_id`."""
        old_insert_ids = self._insert_ids.get(region) or (None,) * len(old_entries)
        if entries is old_entries:
            return old_insert_ids
        evicted_count, old_indexes = find_old_indexes(
            old_entries, entries, nonces_by_entry_id.keys()
        )
        insert_ids = list(old_insert_ids[evicted_count:])
        new_indexes = []
        for old_index in old_indexes:
            if old_index is None:
                new_indexes.append(len(insert_ids))
                insert_ids.append(None)
            else:
                self._record_edit(region, old_entries[old_index], entries[len(insert_ids)])
                insert_ids.append(old_insert_ids[old_index])
        for entry_index in sort_by_append_order(new_indexes, entries, list(nonces_by_entry_id)):
            nonce = nonces_by_entry_id.pop(id(entries[entry_index]), None) or generate_random_id()
            insert_ids[entry_index] = self._create_event_id(nonce)
        return tuple(insert_ids)

    def _record_edit(self, region: str, old: RegionEntrySnapshot, new: RegionEntrySnapshot) -> None:
        if old is not new and get_content_key(old) != get_content_key(new):
            self.record_event(EDIT, {"region": region, "digest": compute_content_digest(new)})

    def _create_event_id(self, nonce: str) -> EventId:
        self._last_number += 1
        return EventId(self._last_number, nonce)
