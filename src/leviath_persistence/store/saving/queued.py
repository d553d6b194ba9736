"""The snapshots queued in a store's lanes, which a direct save commits before its own."""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from leviath_persistence.core.snapshot import Snapshot, get_lineage
from leviath_persistence.errors import RunConflict

ConflictHandler = Callable[[RunConflict], bool]


@dataclass(eq=False)
class QueuedSave:
    snapshot: Snapshot
    on_conflict: ConflictHandler | None
    retained_bytes: int = 0
    """The memory that it retains beyond its successor's. 0 unless it is retained for the history.
    """


class QueuedSaves:
    """A weak index of queued saves. An entry disappears when its lane drops the save."""

    def __init__(self) -> None:
        self._saves = WeakValueDictionary[int, QueuedSave]()

    def add(self, queued_save: QueuedSave) -> None:
        self._saves[id(queued_save)] = queued_save

    def find_predecessors(self, snapshot: Snapshot) -> list[Snapshot]:
        """Return the queued snapshots that `snapshot` descends from, oldest first."""
        lineage = get_lineage(snapshot)
        snapshots_by_id = {}
        for reference in self._saves.valuerefs():  # This returns a copy, so other threads can add.
            queued_save = reference()
            if queued_save is not None and queued_save.snapshot.meta.run_id == snapshot.meta.run_id:
                queued_snapshot = queued_save.snapshot
                queued_id = get_lineage(queued_snapshot).snapshot_id
                if queued_id != lineage.snapshot_id and lineage.includes(queued_id):
                    snapshots_by_id[queued_id] = queued_snapshot
        writers = [snapshot_id.writer for snapshot_id in lineage.snapshot_ids]
        ordered_ids = sorted(
            snapshots_by_id, key=lambda key: (writers.index(key.writer), key.number)
        )
        return [snapshots_by_id[snapshot_id] for snapshot_id in ordered_ids]
