"""Validation of a run's journal, and of its views against the last commit."""

import time
from pathlib import Path

from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.commit.views import ALL_PARTS
from leviath_persistence.journal.commit_records import COMMIT_FRAME_BYTES
from leviath_persistence.journal.frames import LENGTH_BYTES
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.reading.loading import open_journal
from leviath_persistence.store.reading.open_run import open_run
from leviath_persistence.store_base.store import DEFAULT_MAX_FILE_BYTES

_SAVE_DURATION_SECS = 0.05


def verify_journal(path: Path) -> None:
    """Read every known record, and raise `InvalidDocument` at the first corrupt one."""
    directory = Directory(str(path))
    journal = open_journal(directory, DEFAULT_MAX_FILE_BYTES)
    if journal is None:
        return
    for _point in journal.points():
        pass
    _ = journal.model_calls, journal.pending
    with open_run(directory, DEFAULT_MAX_FILE_BYTES) as run:
        if run.frames and run.stored_state.journal_end and run.stored_state.last_commit is None:
            record_offset = run.stored_state.journal_end - COMMIT_FRAME_BYTES + LENGTH_BYTES
            raise run.frames.build_corruption_error(
                record_offset, "is the last commit record, and is corrupt"
            )


def find_stale_views(path: Path) -> list[str]:
    """Return the names of the views that are missing or do not match the last commit."""
    directory = Directory(str(path))
    first = _read_state(directory)
    if not first.stale_views:
        return []
    # Views are briefly stale during each save, so report only those that do not change.
    time.sleep(_SAVE_DURATION_SECS)
    second = _read_state(directory)
    still_stale = first.stale_views & second.stale_views
    return sorted(name for name in still_stale if first.views.get(name) == second.views.get(name))


def _read_state(directory: Directory) -> StoredRunState:
    with open_run(directory, DEFAULT_MAX_FILE_BYTES, ALL_PARTS) as run:
        return run.stored_state
