"""Orphaned directories, which contain this package's files but no run.

Blobs and log lines can precede a run's first save, and are orphaned if that save never happens. A
killed fork and a late write to a deleted run also leave such files.
"""

import stat
from pathlib import Path
from typing import NamedTuple

from leviath_persistence.store.disk import system
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.disk.names import (
    BLOBS,
    DELETION_MARKER,
    HOLD_LOCK_FILES,
    STAGE_LOGS,
    TEMP_FILE_PREFIX,
    is_log_name,
)
from leviath_persistence.store_base.ids import is_blob_name

ORPHAN_AGE_SECS = 3600
"""The grace period during which a listing assumes that the run's first save is in progress."""

LOCK_FILES = *HOLD_LOCK_FILES, system.LOCK_FILE


class DirectoryContents(NamedTuple):
    """A summary of a directory that has no run."""

    has_own_files: bool
    has_data: bool
    """Whether the directory has any of this package's files other than lock files."""
    foreign_paths: set[str]
    """The relative paths of entries that this package does not write before a first save."""
    changed_at: float
    """The modification time of the newest blob or log, or else of the directory."""


def inspect_contents(directory: Directory) -> DirectoryContents:
    has_own_files = False
    foreign_paths = set()
    modified_times = []
    unvisited = [Path(directory.path)]
    while unvisited:
        for path in unvisited.pop().iterdir():
            stat_result = path.lstat()
            path_parts = path.relative_to(directory.path).parts
            is_directory = stat.S_ISDIR(stat_result.st_mode)
            if system.is_link(stat_result) or not _is_own_entry(path_parts, is_directory):
                foreign_paths.add("/".join(path_parts))
            elif is_directory:
                unvisited.append(path)
            else:
                has_own_files = True
                if path.name not in LOCK_FILES:
                    modified_times.append(stat_result.st_mtime)
    changed_at = max(modified_times, default=directory.stat_result.st_mtime)
    return DirectoryContents(has_own_files, bool(modified_times), foreign_paths, changed_at)


def _is_own_entry(path_parts: tuple[str, ...], is_directory: bool) -> bool:
    *parents, name = path_parts
    if is_directory:
        is_stage = parents == [STAGE_LOGS] and name.removesuffix(".moving").isdecimal()
        return is_stage or (not parents and name in (BLOBS, STAGE_LOGS))
    if name.startswith(TEMP_FILE_PREFIX):
        return True
    if not parents:
        return name in (DELETION_MARKER, *LOCK_FILES)
    if parents == [BLOBS]:
        return bool(is_blob_name(name))
    return len(parents) == 2 and bool(is_log_name(name))
