"""The queue of one run's unsaved snapshots, which coalesces them where possible.

A snapshot has all of its agent's unsaved model calls, so it normally supersedes the previous one.
It does not if it lacks one of that snapshot's entries, or if a rewind occurred between them. The
previous snapshot is then *retained* for the history, within the memory limit.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import replace
from itertools import islice

from leviath_persistence.core.change_tracking.events import REWIND
from leviath_persistence.core.change_tracking.lineage import NULL_SNAPSHOT_ID
from leviath_persistence.core.snapshot import Snapshot, fill_missing_parts, get_events, get_lineage
from leviath_persistence.host.memory_usage import (
    iterate_entries,
    measure_exclusive_bytes,
    measure_unshared_bytes,
)
from leviath_persistence.store.saving.queued import QueuedSave


class Backlog:
    def __init__(self, *saves: QueuedSave) -> None:
        self.saves = deque(saves)
        """The queued saves, oldest first."""
        self.retained_bytes = 0
        """The memory of the retained snapshots, excluding objects shared with the newest snapshot.
        """

    def get_oldest_group(self, max_count: int) -> list[QueuedSave]:
        """Return up to `max_count` of the oldest saves, each descending from the previous one."""
        group = [self.saves[0]]
        for save in islice(self.saves, 1, max_count):
            if not (group[-1].retained_bytes and _is_descendant(save.snapshot, group[-1].snapshot)):
                break
            group.append(save)
        return group

    def pop_oldest(self, count: int) -> None:
        for _ in range(count):
            self.retained_bytes -= self.saves.popleft().retained_bytes

    def add(self, save: QueuedSave, max_bytes: int) -> bool:
        """Queue `save`. Return False if history was dropped to stay within `max_bytes`."""
        save.retained_bytes = 0
        is_lossless = True
        if self.saves and _is_descendant(save.snapshot, self.saves[-1].snapshot):
            is_lossless = self._retain_or_skip(self.saves.pop(), save, max_bytes)
        elif self.saves and _is_descendant(self.saves[-1].snapshot, save.snapshot):
            older = save
            save = self.saves.pop()
            is_lossless = self._retain_or_skip(older, save, max_bytes)
        self.saves.append(save)
        return is_lossless

    def _retain_or_skip(self, older: QueuedSave, newest: QueuedSave, max_bytes: int) -> bool:
        previous = self.saves[-1].snapshot if self.saves else None
        if _is_needed_for_history(older.snapshot, previous, newest.snapshot):
            older.retained_bytes = measure_exclusive_bytes(older.snapshot, newest.snapshot)
            self.retained_bytes += older.retained_bytes
            self.saves.append(older)
        else:
            self._skip(older, newest)

        is_lossless = True
        while self.retained_bytes > max_bytes and self.saves and self.saves[-1].retained_bytes:
            self._skip(self.saves.pop(), newest)
            is_lossless = False
        return is_lossless

    def _skip(self, skipped: QueuedSave, newest: QueuedSave) -> None:
        self.retained_bytes -= skipped.retained_bytes
        newest.snapshot = _merge_snapshots(skipped.snapshot, newest.snapshot)
        if self.saves and self.saves[-1].retained_bytes:
            # `previous` may now be the only owner of objects that it shared with `skipped`.
            previous = self.saves[-1]
            added_bytes = measure_unshared_bytes(
                previous.snapshot, skipped.snapshot, newest.snapshot
            )
            previous.retained_bytes += added_bytes
            self.retained_bytes += added_bytes


def _merge_snapshots(old: Snapshot, new: Snapshot) -> Snapshot:
    old_events = get_events(old)
    new_events = get_events(new)
    if (
        old_events
        and new_events
        and (events := new_events.merge_older(old_events)) is not new_events
    ):
        new = replace(new, events=events)
    return fill_missing_parts(old, new)


def _is_needed_for_history(old: Snapshot, previous: Snapshot | None, new: Snapshot) -> bool:
    return _is_rewound_between(old, new) or _has_exclusive_entries(old, previous, new)


def _is_descendant(snapshot: Snapshot, other: Snapshot) -> bool:
    lineage = get_lineage(snapshot)
    other_id = get_lineage(other).snapshot_id
    if lineage.snapshot_id == other_id == NULL_SNAPSHOT_ID:
        return snapshot == other
    return lineage.includes(other_id)


def _is_rewound_between(old: Snapshot, new: Snapshot) -> bool:
    """The state before a rewind must be committed, so that the history has what was undone."""
    old_events = get_events(old)
    events = get_events(new)
    if old_events is None or events is None:
        return False
    return any(event.kind == REWIND for event in events.get_events_after(old_events.last_number))


def _has_exclusive_entries(old: Snapshot, previous: Snapshot | None, new: Snapshot) -> bool:
    """Return whether `old` has an entry that neither `previous` nor `new` would save."""
    if new.context is None or get_events(old) is None:
        return False  # The window of `old` is merged into `new`, or is already saved.
    old_ids = _get_insert_ids(old)
    new_ids = _get_insert_ids(new)
    if old_ids is not None and new_ids is not None:
        previous_ids = _get_insert_ids(previous) if previous else None
        return bool(old_ids.difference(new_ids, previous_ids or ()))
    # The host replaced a window, so compare entries by content.
    neighbor_entries = {*iterate_entries(new), *(iterate_entries(previous) if previous else ())}
    return not neighbor_entries.issuperset(iterate_entries(old))


def _get_insert_ids(snapshot: Snapshot) -> set[Hashable] | None:
    """Return the ids of the snapshot's insert events, or None if the host replaced its window."""
    events = get_events(snapshot)
    if events is None or events.context is not snapshot.context:
        return None
    return set[Hashable]().union(*events.insert_ids.values()) - {None}  # A loaded entry has None.
