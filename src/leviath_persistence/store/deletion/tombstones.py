"""Tombstones of deleted runs, which stop a snapshot in another process from recreating one.

A tombstone is an empty file. Its name is a hash of the run's id and start time, and its
modification time is the time of the deletion.
"""

import os
import time
from contextlib import suppress

from leviath_persistence.models.generated import RunMeta
from leviath_persistence.store.disk.names import TOMBSTONES
from leviath_persistence.store.disk.runs_directory import RunsDirectory
from leviath_persistence.store_base.ids import get_tombstone_name
from leviath_persistence.store_base.store import MAX_TOMBSTONE_AGE_SECS


def try_write_tombstone(root: RunsDirectory, meta: RunMeta) -> bool:
    """Return False if it cannot be written, as on a full disk."""
    try:
        runs_directory = root.open()
        runs_directory.inherit_sharing(runs_directory.stat_result)
        directory = runs_directory.open_subdirectory(TOMBSTONES, create=True)
        name = get_tombstone_name(meta)
        directory.remove(name)  # Only a file's owner may set its times.
        directory.append(name, b"", 0)
        now_ns = time.time_ns()  # The file system's own clock lags by a few milliseconds.
        os.utime(directory / name, ns=(now_ns, now_ns))
        directory.sync()
    except OSError:
        return False
    return True


def was_deleted_since(root: RunsDirectory, meta: RunMeta, since_ns: int | None) -> bool:
    """Return whether the run was deleted after `since_ns`, the creation time of its agent."""
    if since_ns is not None:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            path = os.path.join(root.path, TOMBSTONES, get_tombstone_name(meta))
            return os.lstat(path).st_mtime_ns > since_ns
    return False


def remove_expired_tombstones(root: RunsDirectory) -> None:
    expiry_time = time.time() - MAX_TOMBSTONE_AGE_SECS
    with suppress(FileNotFoundError, PermissionError):
        directory = root.open().open_subdirectory(TOMBSTONES)
        for name in os.listdir(directory.path):
            stat_result = directory.stat_entry(name)
            if stat_result and stat_result.st_mtime < expiry_time:
                directory.remove(name)
