"""The pending writes of one run in a lane."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from leviath_persistence.core.mapping.agent import build_cancelled_snapshot
from leviath_persistence.core.snapshot import Snapshot, get_events, get_lineage
from leviath_persistence.errors import (
    LaneFull,
    PersistenceError,
    RunCancelled,
    RunConflict,
    TimedOut,
)
from leviath_persistence.host.backlog import Backlog
from leviath_persistence.host.failures import is_retryable, to_run_error
from leviath_persistence.store.disk import runs_directory
from leviath_persistence.store.disk.names import Pane
from leviath_persistence.store.disk.run_claims import remove_claim
from leviath_persistence.store.run_store import RunStore
from leviath_persistence.store.saving.queued import ConflictHandler, QueuedSave
from leviath_persistence.store.saving.saver import INVALID_SNAPSHOT_ERRORS

_LINES = "lines"
_DISK = "disk"
_HISTORY = "history"
"""Queued entries or calls were lost. A later save does not clear this failure."""

_MAX_GROUP_SIZE = 500
"""Bounds the time for which one group commit holds the run's write lock."""


class FailureKey(NamedTuple):
    """Identifies the source of a failure. A later success with the same key clears it."""

    run_id: str | None
    origin: object
    """The failed operation, such as a snapshot's writer id, `_LINES` or `_DISK`."""


class WriteResult(NamedTuple):
    failure_key: FailureKey
    error: PersistenceError | None
    on_conflict: ConflictHandler | None = None


@dataclass(slots=True)
class QueuedLines:
    texts: list[str]
    line_bytes: int
    on_conflict: ConflictHandler | None


@dataclass(eq=False)
class FlushRequest:
    """A barrier for all earlier work. Each run's job decrements `remaining_run_count`."""

    on_written: Callable[[], object]
    on_reported: Callable[[], object]
    """Called after `on_written`, once every failure has been passed to `on_error`."""
    is_close: bool = False
    remaining_run_count: int = 0


@dataclass(slots=True)
class Job:
    run_id: str
    backlog: Backlog = field(default_factory=Backlog)
    lines: dict[tuple[int, Pane], QueuedLines] = field(default_factory=dict)
    flushes: list[FlushRequest] = field(default_factory=list)
    released_claims: list[str] = field(default_factory=list)
    """A dispatcher's claims on the run, to be removed after all other writes."""
    locked_since: float | None = None
    """When the run was first found locked. None once the lock timeout has been reported."""

    @property
    def is_done(self) -> bool:
        return not (self.backlog.saves or self.lines)

    @property
    def line_bytes(self) -> int:
        return sum(lines.line_bytes for lines in self.lines.values())

    def merge(self, newer: "Job", max_retained_bytes: int) -> bool:
        """Merge `newer` into this job.

        Return False if history was dropped to stay within the limit.
        """
        is_lossless = True
        for save in newer.backlog.saves:
            is_lossless &= self.backlog.add(save, max_retained_bytes)
        for key, newer_lines in newer.lines.items():
            if key in self.lines:
                self.lines[key].texts += newer_lines.texts
                self.lines[key].line_bytes += newer_lines.line_bytes
            else:
                self.lines[key] = newer_lines
        self.flushes += newer.flushes
        self.released_claims += newer.released_claims
        return is_lossless

    def write(self, store: RunStore) -> Iterator[WriteResult]:
        """Perform all writes. Work that meets a lock or a transient error remains in the job."""
        error = None
        max_group_size = _MAX_GROUP_SIZE
        has_lost_entries = False
        while self.backlog.saves:
            group = self.backlog.get_oldest_group(max_group_size)
            error = self._try_write(_save_group, store, [save.snapshot for save in group])
            if isinstance(error, (LaneFull, *INVALID_SNAPSHOT_ERRORS)) and len(group) > 1:
                max_group_size = 1  # The error may affect only some of the snapshots.
                continue
            history_error: PersistenceError | None = None
            if isinstance(error, LaneFull):
                history_error = None if has_lost_entries else error
                has_lost_entries = True
                error = None
            elif isinstance(error, RunCancelled):
                history_error = self._try_write(_save_as_cancelled, store, group)
            if is_retryable(history_error or error):
                yield from self._postpone_write(history_error or error)
                return

            on_conflict = group[-1].on_conflict
            if history_error is not None:
                yield WriteResult(FailureKey(self.run_id, _HISTORY), history_error, on_conflict)
            writer = get_lineage(group[-1].snapshot).snapshot_id.writer
            yield WriteResult(FailureKey(self.run_id, writer), error, on_conflict)
            self.backlog.pop_oldest(len(group))
        if isinstance(error, RunConflict) and not isinstance(error, RunCancelled):
            self.lines.clear()  # This host no longer owns the run.
        for (stage_index, pane), lines in list(self.lines.items()):
            error = self._try_write(store.append_lines, self.run_id, stage_index, lines.texts, pane)
            if is_retryable(error):
                yield from self._postpone_write(error)
                return
            if error is not None:  # Use a separate key, so that a later success does not clear it.
                yield WriteResult(FailureKey(self.run_id, _LINES), error, lines.on_conflict)
            del self.lines[stage_index, pane]
        while self.released_claims:
            remove_claim(self.released_claims.pop())
        self.locked_since = None
        yield WriteResult(FailureKey(self.run_id, _DISK), None)

    def _postpone_write(self, error: PersistenceError | None) -> Iterator[WriteResult]:
        """Report `error`, unless the run has been locked for less than the lock timeout."""
        now = time.monotonic()
        if self.locked_since is None:
            self.locked_since = now
        if (
            isinstance(error, TimedOut)
            and now - self.locked_since < runs_directory.LOCK_TIMEOUT_SECS
        ):
            return
        self.locked_since = None
        yield WriteResult(FailureKey(self.run_id, _DISK), error)

    def _try_write(self, write: Callable[..., None], *arguments: object) -> PersistenceError | None:
        try:
            write(*arguments)
        except BaseException as error:  # No exception may terminate a writer thread.
            return to_run_error(error, self.run_id)
        return None


def _save_group(store: RunStore, snapshots: list[Snapshot]) -> None:
    *predecessors, newest = snapshots
    store.save(replace(newest, predecessors=predecessors))


def _save_as_cancelled(store: RunStore, group: list[QueuedSave]) -> None:
    """Save the queued, already billed turns, and leave the run cancelled."""
    # Only an agent's own snapshot has events; a dispatcher's repeat of a saved one has none.
    unsaved = [save.snapshot for save in group if get_events(save.snapshot)]
    if unsaved:
        _save_group(store, list(map(build_cancelled_snapshot, unsaved)))
