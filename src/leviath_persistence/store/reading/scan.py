"""Incremental scanning of every `meta.json` in a runs directory."""

import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

from leviath_persistence.codec.load import META, META_FILE
from leviath_persistence.errors import (
    InvalidDocument,
    PersistenceError,
    RunIdInUse,
    RunNotFound,
    UnsupportedFormat,
    is_system_call_error,
    to_storage_error,
)
from leviath_persistence.journal.commit_records import COMMIT_FRAME_BYTES, is_commit_of_meta
from leviath_persistence.journal.frames import FrameReader
from leviath_persistence.journal.tail import has_own_header
from leviath_persistence.models.generated import RunMeta
from leviath_persistence.store.deletion.orphans import ORPHAN_AGE_SECS, inspect_contents
from leviath_persistence.store.disk import signatures, system
from leviath_persistence.store.disk.directory import Directory, open_regular_file, read_file
from leviath_persistence.store.disk.names import JOURNAL, RESERVED_PREFIX
from leviath_persistence.store.disk.runs_directory import check_not_binary
from leviath_persistence.store.disk.signatures import FileSignature, get_non_racy_signature
from leviath_persistence.store.reading.loading import is_run_present
from leviath_persistence.store.reading.open_run import open_run
from leviath_persistence.store_base.ids import check_run_id, is_run_id
from leviath_persistence.store_base.problems import Problem


class Scan(NamedTuple):
    """All runs by directory name, newest first, and a `Problem` for each unreadable run."""

    runs: dict[str, RunMeta]
    problems: list[Problem]


class _MetaFile(NamedTuple):
    path: str
    signature: FileSignature | None
    """The file's signature when it was read."""

    def has_changed(self) -> bool:
        try:
            return signatures.get_change_signature(os.lstat(self.path)) != self.signature
        except OSError:
            return True


class _Entries(NamedTuple):
    """The entries of a runs directory."""

    signature: FileSignature | None
    directories: set[str]
    other_names: set[str]


class Scanner:
    """Caches the runs of the last scan only."""

    def __init__(self) -> None:
        # Reentrant for signal handlers. One lock for each process, because a fork may copy a held
        # lock.
        self._locks: dict[int, threading.RLock] = {}
        self._entries = _Entries(None, set(), set())
        self._last_scan: tuple[dict[str, RunMeta], dict[str, _MetaFile]] = {}, {}

    def scan(self, root: Directory, max_file_bytes: int) -> Scan:
        # Serialize concurrent scans, so that all but the first use the cache.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            now_ns = time.time_ns()
            entries = _list_entries(root, self._entries, now_ns)
            self._entries = entries
            runs, files = self._last_scan
            self._last_scan = {}, {}  # An interrupted scan must leave the cache empty.

            changed = {name for name, file in files.items() if file.has_changed()}
            added_or_removed = entries.directories ^ files.keys()
            problems = []
            is_in_order = True
            for name in sorted(changed | added_or_removed | entries.other_names):
                result = _read_run_or_problem(
                    root, name, name in entries.directories, max_file_bytes, now_ns
                )
                if isinstance(result, _Run):
                    if name not in runs or runs[name].started_at != result.meta.started_at:
                        is_in_order = False
                    runs[name] = result.meta
                    files[name] = result.file
                else:
                    runs.pop(name, None)
                    files.pop(name, None)
                    if result is not None:
                        problems.append(result)

            if not is_in_order:
                names = sorted(runs, key=lambda name: (runs[name].started_at, name), reverse=True)
                runs = {name: runs[name] for name in names}
            scan = Scan(runs.copy(), problems)
            self._last_scan = runs, files
            return scan


def _list_entries(root: Directory, last: _Entries, now_ns: int) -> _Entries:
    signature = get_non_racy_signature(now_ns, os.stat(root.path))
    if signature is not None and signature == last.signature:
        return last
    with os.scandir(root.path) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(RESERVED_PREFIX)]
    directories = {entry.name for entry in entries if system.is_real_directory(entry)}
    return _Entries(signature, directories, {entry.name for entry in entries} - directories)


class _Run(NamedTuple):
    meta: RunMeta
    file: _MetaFile


def _read_run_or_problem(
    root: Directory, name: str, is_directory: bool, max_file_bytes: int, now_ns: int
) -> _Run | Problem | None:
    """Return None if `name` is not a run, was just deleted, or has its first save in progress."""
    try:
        if not is_directory:
            if root.stat_entry(f"{name}/{META_FILE}"):
                root.open_subdirectory(name)  # Raises the error for a symbolic link.
            return None
        run = _read_run(root, name, max_file_bytes, now_ns)
        if run is None:
            _check_directory_without_run(root.open_subdirectory(name))
        elif run.meta.run_id != name:
            raise RunIdInUse(
                f"this directory is a copy of run {run.meta.run_id!r}; expected its name to be "
                "the run id"
            )
        return run
    except FileNotFoundError:
        return None
    except (OSError, PersistenceError) as error:
        if not (isinstance(error, PersistenceError) or is_system_call_error(error)):
            raise
        if isinstance(error, PermissionError) and not is_run_id(name):
            return None  # For example, a volume's `lost+found`.
        return _build_problem(Path(root.path, name), error)


def _read_run(root: Directory, name: str, max_file_bytes: int, now_ns: int) -> _Run | None:
    path = f"{root / name}{os.sep}{META_FILE}"
    signature = None
    try:
        data, stat_result = read_file(path, max_file_bytes)
        check_run_id(name)
        signature = get_non_racy_signature(now_ns, stat_result)
        if not _may_be_stale(root / name, data, max_file_bytes):
            return _Run(META.load(data, path), _MetaFile(path, signature))
    except (FileNotFoundError, InvalidDocument):
        pass  # The journal may have the meta. Otherwise `open_run` raises the same error.
    with open_run(root.open_subdirectory(name), max_file_bytes) as run:
        return _Run(run.meta, _MetaFile(path, signature)) if is_run_present(run) else None


def _may_be_stale(directory: str, meta_json: bytes, max_file_bytes: int) -> bool:
    """Return whether this package's journal exists and its last commit differs from `meta_json`."""
    path = f"{directory}{os.sep}{JOURNAL}"
    try:
        file, stat_result = open_regular_file(path)
    except FileNotFoundError:
        return False
    with file:
        frames = FrameReader(file, stat_result.st_size, path, max_file_bytes)
        tail = frames.read(max(0, frames.size - COMMIT_FRAME_BYTES), COMMIT_FRAME_BYTES)
        return not is_commit_of_meta(tail, meta_json) and has_own_header(frames)


def _check_directory_without_run(directory: Directory) -> None:
    check_not_binary(directory)
    try:
        contents = inspect_contents(directory)
    except PermissionError:
        return  # An unreadable directory was not created by this package.
    if contents.has_own_files and time.time() - contents.changed_at > ORPHAN_AGE_SECS:
        remedy = (
            "it also contains unrelated files" if contents.foreign_paths else "prune removes it"
        )
        raise RunNotFound(
            f"this directory has files of a run that was deleted or never saved; {remedy}"
        )


def _build_problem(directory: Path, error: OSError | PersistenceError) -> Problem:
    is_directory_error = isinstance(error, (RunIdInUse, RunNotFound, UnsupportedFormat))
    cause = error if isinstance(error, PersistenceError) else to_storage_error(error, directory)
    return Problem(
        directory if is_directory_error else directory / META_FILE, cause.with_traceback(None)
    )
