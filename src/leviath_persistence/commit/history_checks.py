"""Checks that a committed or skipped save leaves no gap in a run's history."""

from collections.abc import Sequence

from leviath_persistence.commit.plan import find_recorded_events
from leviath_persistence.commit.stored_run import StoredRun
from leviath_persistence.core.change_tracking.lineage import VersionToken
from leviath_persistence.core.snapshot import Snapshot, get_events
from leviath_persistence.errors import InvalidArgument, LaneFull
from leviath_persistence.journal.transaction_events import has_unrecorded_entries


def require_no_event_gap(
    run: StoredRun, snapshot: Snapshot, version_token: VersionToken | None
) -> None:
    """Raise if the agent has released an event that was never saved to this run."""
    events = get_events(snapshot)
    if events is None or events.last_released is None:
        return
    if version_token and version_token.last_event_number >= events.last_released.number:
        return
    if find_recorded_events(run, snapshot, None).is_missing(events.last_released):
        raise InvalidArgument(
            f"the history of run {snapshot.meta.run_id!r} in this store would lack "
            "events that the agent has saved elsewhere; to use two stores, take one snapshot with "
            "snapshot_agent and save it to both; to move a run, restore it from the first store"
        )


def require_recorded_entries(run: StoredRun, superseded: Sequence[Snapshot]) -> None:
    """Raise if the journal lacks an entry of the queued snapshots that a later save superseded."""
    recorded = find_recorded_events(run, superseded[0], None)
    for snapshot in superseded:
        events = get_events(snapshot)
        if events and has_unrecorded_entries(events, recorded):
            raise LaneFull(
                f"the history of run {snapshot.meta.run_id!r} lacks entries that were queued in "
                "the lane, because a later snapshot was saved first; flush the lane before you "
                "save its agent through another store or process"
            )
