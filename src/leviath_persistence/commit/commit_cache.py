"""The cache of a run's last commit. It only avoids reads; saves are correct without it."""

from collections.abc import Mapping
from dataclasses import dataclass

from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.core.snapshot import Snapshot


@dataclass(frozen=True)
class CachedCommit:
    """A run's state at one commit."""

    snapshot: Snapshot
    commit_id: str
    checksums: Mapping[str, int]
    last_event: int | None = None
    """The sequence number of the commit's last event. None after a load."""

    def is_current(self, stored_state: StoredRunState) -> bool:
        last = stored_state.last_commit
        if last is None:
            return False
        return (
            last.commit_record.id == self.commit_id and last.commit_record.views == self.checksums
        )
