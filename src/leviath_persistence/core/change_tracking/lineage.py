"""Snapshot lineage, which a store uses for optimistic concurrency control.

Each agent is a *writer* with a random id, and numbers its snapshots. A copy of an agent is a new
writer, whose snapshots descend from those that the original took before the copy.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from leviath_persistence.core.process import generate_random_id, get_process_id, get_time_ns

_MAX_RETAINED_WRITERS = 100
_CANCELLED_SUFFIX = "!"
_HOST_STORAGE = ""
"""The key of the version token from `Agent.mark_saved`. No runs directory has this path."""


class SnapshotId(NamedTuple):
    writer: str
    number: int

    def to_cancelled(self) -> "SnapshotId":
        """Return the id under which a lane saves this snapshot as cancelled."""
        return SnapshotId(self.writer + _CANCELLED_SUFFIX, self.number)

    def to_original(self) -> "SnapshotId":
        """The inverse of `to_cancelled`. Any other id is returned unchanged."""
        return SnapshotId(self.writer.removesuffix(_CANCELLED_SUFFIX), self.number)


NULL_SNAPSHOT_ID = SnapshotId("", 0)
"""The id of a loaded or manually constructed snapshot."""


def _includes_id(latest_ids: tuple[SnapshotId, ...], snapshot_id: SnapshotId) -> bool:
    return any(
        latest.writer == snapshot_id.writer and latest.number >= snapshot_id.number
        for latest in reversed(latest_ids)
    )


@dataclass(frozen=True, eq=False)
class VersionToken:
    """Identifies the version of a run that a store loaded or saved."""

    content_hash: str
    """The hash of the run's files in that version."""
    saved_ids: tuple[SnapshotId, ...] = ()
    """The `snapshot_ids` of the saved lineage. Empty for a load."""
    last_event_number: int = 0
    """The sequence number of the last saved event."""

    def is_later_than(self, snapshot_id: SnapshotId) -> bool:
        return (
            _includes_id(self.saved_ids, snapshot_id)
            and self.saved_ids[-1].to_original() != snapshot_id
        )


@dataclass(frozen=True)
class SnapshotLineage:
    """The ancestors of one snapshot. It is plain data, so it can be pickled."""

    run_id: str
    loaded_state_ids: tuple[str, ...] = ()
    """The store's ids of the loaded state, and of any cancel in that state."""
    snapshot_ids: tuple[SnapshotId, ...] = ()
    """The latest snapshot id of each writer since the load, oldest first, ending with this one."""
    version_tokens: dict[str, VersionToken] = field(default_factory=dict)
    """The latest token from each store.

    An agent shares this dict with its snapshots, so it observes a save on another thread.
    """
    created_ns: int | None = None
    """The time of the load, or of a new agent's first snapshot. None for a manual snapshot."""

    @property
    def snapshot_id(self) -> SnapshotId:
        return self.snapshot_ids[-1] if self.snapshot_ids else NULL_SNAPSHOT_ID

    def includes(self, snapshot_id: SnapshotId) -> bool:
        """Return whether `snapshot_id` is this snapshot or one of its ancestors."""
        return _includes_id(self.snapshot_ids, snapshot_id)

    def __reduce__(self) -> tuple[Any, ...]:
        # Copy the dict, because another thread may add a token during pickling.
        return SnapshotLineage, (
            self.run_id,
            self.loaded_state_ids,
            self.snapshot_ids,
            self.version_tokens.copy(),
            self.created_ns,
        )


class LineageTracker:
    """Assigns a lineage to each snapshot of one agent."""

    def __init__(self, latest: SnapshotLineage | None = None) -> None:
        self.latest = latest or SnapshotLineage(run_id="")
        self._process_id: int | None = None
        """The process of the last snapshot. After a fork, the tracker becomes a new writer."""

    def copy(self) -> "LineageTracker":
        return LineageTracker(self.latest)

    def __deepcopy__(self, _memo: object) -> "LineageTracker":
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return LineageTracker, (self.latest,)

    def mark_saved(self, saved: SnapshotLineage) -> None:
        """Record a save by the host, so that the ids of earlier writers can be dropped."""
        self.latest.version_tokens[_HOST_STORAGE] = VersionToken("", saved.snapshot_ids)

    def create_next_lineage(self, run_id: str) -> SnapshotLineage:
        latest = self.latest if self.latest.run_id == run_id else SnapshotLineage(run_id)
        if latest.created_ns is None:
            latest = replace(latest, created_ns=get_time_ns())
        if latest.snapshot_ids and self._process_id == get_process_id():
            earlier_ids = latest.snapshot_ids[:-1]
            snapshot_id = SnapshotId(latest.snapshot_id.writer, latest.snapshot_id.number + 1)
        else:
            earlier_ids = _get_retained_ids(latest)
            snapshot_id = SnapshotId(generate_random_id(), 1)
        self.latest = replace(latest, snapshot_ids=(*earlier_ids, snapshot_id))
        self._process_id = get_process_id()
        return self.latest


def _get_retained_ids(lineage: SnapshotLineage) -> tuple[SnapshotId, ...]:
    """Bound the lineage of an often copied agent: drop old writers once a recent one has saved."""
    recent_ids = lineage.snapshot_ids[-_MAX_RETAINED_WRITERS:]
    version_tokens = list(lineage.version_tokens.values())
    if any(
        version_token.saved_ids and _includes_id(recent_ids, version_token.saved_ids[-1])
        for version_token in version_tokens
    ):
        return recent_ids
    return lineage.snapshot_ids
