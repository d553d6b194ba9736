"""Deletion of a run.

Renaming `meta.json` commits the deletion; the files are removed afterwards.
"""

import os
import shutil
from contextlib import suppress
from functools import partial

from leviath_persistence.codec.load import META_FILE, VIEWS
from leviath_persistence.core.run_state import has_stopped, was_interrupted
from leviath_persistence.errors import RunOwnedByLeviath, RunTakenOver
from leviath_persistence.models.generated import RunMeta, RunStatus
from leviath_persistence.store.deletion.orphans import LOCK_FILES, inspect_contents
from leviath_persistence.store.deletion.tombstones import try_write_tombstone
from leviath_persistence.store.disk import system
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.disk.names import DELETION_MARKER, HOLD_LOCK_FILES, JOURNAL
from leviath_persistence.store.disk.run_lock import is_held
from leviath_persistence.store.disk.runs_directory import (
    RunsDirectory,
    check_not_binary,
    is_marked_as_deleted,
)
from leviath_persistence.store.reading.open_run import open_run


def is_live_in_leviath(meta: RunMeta | None) -> bool:
    """Return whether Leviath may still write to the run. False for an interrupted run."""
    if meta is None or meta.status is RunStatus.COMPLETE_INTERACTIVE:
        return True
    return not (has_stopped(meta) or was_interrupted(meta))


def delete_run(root: RunsDirectory, run_id: str, expected_meta: RunMeta | None = None) -> None:
    """Delete a run. With `expected_meta`, raise `RunTakenOver` if it is held or has changed."""

    def delete_contents(directory: Directory) -> None:
        if is_marked_as_deleted(directory):
            return finish_deletion(directory)
        meta = _check_deletable(root, run_id, directory, expected_meta)
        lacks_tombstone = meta is not None and not try_write_tombstone(root, meta)
        _mark_as_deleted(directory)
        finish_deletion(directory)
        if meta is not None and lacks_tombstone:
            try_write_tombstone(root, meta)  # The deletion has freed space on a full disk.

    with root.enter_run_directory(run_id, even_if_deleted=True) as directory:
        root.run_with_lock(directory, partial(delete_contents, directory))
        remove_if_empty(directory)


def _check_deletable(
    root: RunsDirectory, run_id: str, directory: Directory, expected_meta: RunMeta | None
) -> RunMeta | None:
    """Raise if the run must not be deleted. Otherwise return its meta, or None if unreadable."""
    with open_run(directory, root.max_file_bytes) as run:
        stored_state = run.stored_state
    if not stored_state.has_run:
        check_not_binary(directory)
    if stored_state.is_owned_by_leviath and is_live_in_leviath(stored_state.meta):
        raise RunOwnedByLeviath(
            f"Leviath may be running {directory.path}; expected a stopped run, so `lev cancel` it "
            "first"
        )
    if expected_meta is not None and (stored_state.meta != expected_meta or is_held(directory)):
        raise RunTakenOver(f"run {run_id!r} has changed since it was selected for deletion")
    if not stored_state.has_run and not inspect_contents(directory).foreign_paths <= {
        *VIEWS,
        JOURNAL,
    }:
        raise root.build_not_found_error(run_id)  # The directory belongs to another program.
    return stored_state.meta


def clear_orphaned_files(directory: Directory, max_modified_time: float | None) -> bool:
    """Empty an orphaned directory, and return whether it was emptied.

    It is skipped if it has a blob or log newer than `max_modified_time`, or any at all if that is
    None. The caller must hold the write lock.
    """
    finish_deletion(directory)
    contents = inspect_contents(directory)
    is_in_use = (
        contents.has_data if max_modified_time is None else contents.changed_at > max_modified_time
    )
    if contents.foreign_paths or is_in_use:
        return False
    _remove_contents(directory)
    return True


def _mark_as_deleted(directory: Directory) -> None:
    if directory.stat_entry(META_FILE):
        system.retry_on_sharing_violation(
            partial(os.replace, directory / META_FILE, directory / DELETION_MARKER)
        )
    else:
        directory.append(DELETION_MARKER, b"", 0)
    directory.sync()


def finish_deletion(directory: Directory) -> None:
    """Complete an interrupted deletion, if there is one. The caller must hold the write lock."""
    if directory.stat_entry(DELETION_MARKER) is None:
        return
    if directory.stat_entry(META_FILE) is None:
        _remove_contents(directory)
    directory.remove(DELETION_MARKER)


def _remove_contents(directory: Directory) -> None:
    """Remove everything except the deletion marker and the lock files."""
    for name in set(os.listdir(directory.path)) - {DELETION_MARKER, *LOCK_FILES}:
        path = directory / name
        is_tree = os.path.isdir(path) and not system.is_link(os.lstat(path))
        system.retry_on_sharing_violation(partial(shutil.rmtree if is_tree else os.unlink, path))


def remove_abandoned_locks(directory: Directory) -> None:
    for name in HOLD_LOCK_FILES:
        if directory.stat_entry(name) is None:
            continue
        abandoned_lock = system.lock_file(directory / name, directory.permission_mode)
        if abandoned_lock:
            system.unlock_file(abandoned_lock, directory / name)


def remove_if_empty(directory: Directory) -> None:
    with suppress(OSError):  # The directory may be held, or may contain a new run.
        remove_abandoned_locks(directory)
        os.rmdir(directory.path)
