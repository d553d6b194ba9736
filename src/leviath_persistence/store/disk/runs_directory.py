"""The runs directory: lookup of run directories, and their write locks."""

import errno
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from leviath_persistence.codec.load import META_FILE
from leviath_persistence.errors import (
    InvalidArgument,
    RunIdInUse,
    RunNotFound,
    StorageError,
    TimedOut,
    UnsupportedFormat,
    translate_os_errors,
)
from leviath_persistence.store.disk import system
from leviath_persistence.store.disk.directory import Directory, make_directories
from leviath_persistence.store.disk.names import DELETION_MARKER, JOURNAL
from leviath_persistence.store_base.ids import check_run_id

T = TypeVar("T")

LOCK_TIMEOUT_SECS = 5.0

should_wait_for_locks = ContextVar("should_wait_for_locks", default=True)
"""False on a lane's threads, which requeue a locked run instead of waiting."""


def check_not_binary(directory: Directory) -> None:
    """Raise `UnsupportedFormat` if a directory without `meta.json` holds a binary run."""
    if directory.has_prefix(JOURNAL, b"LVR2"):
        raise UnsupportedFormat(
            f"{directory.path} is in the binary format of a newer Leviath ({JOURNAL}); read "
            "it through `lev serve`"
        )


def is_marked_as_deleted(directory: Directory) -> bool:
    return (
        directory.stat_entry(META_FILE) is None
        and directory.stat_entry(DELETION_MARKER) is not None
    )


def _require_exact_name(root: Directory, run_id: str) -> None:
    """Raise if `run_id` matches a directory only because the file system is case-insensitive.

    A saved run has its id in its meta. Before that, only a listing shows the directory's real name.
    """
    other_case = run_id.swapcase()
    if other_case == run_id or root.stat_entry(other_case) is None:
        return
    names = os.listdir(root.path)
    if run_id not in names and run_id.lower() in map(str.lower, names):
        raise RunIdInUse(
            f"run_id {run_id!r} resolves to a directory whose name differs only in case"
        )


def get_directory_id(directory: Directory) -> tuple[int, int]:
    return directory.stat_result.st_dev, directory.stat_result.st_ino


class RunsDirectory:
    """The root directory of a store.

    It has no thread lock, which a fork or signal could deadlock on.
    """

    def __init__(self, path: str, max_file_bytes: int, permission_mode: int) -> None:
        self.path = path
        self.permission_mode = permission_mode
        self.max_file_bytes = max_file_bytes
        self.real_path = os.path.realpath(path)
        self.has_existed = False
        self._writing_threads: set[tuple[int, str]] = set()

    def open(self, *, create: bool = False) -> Directory:
        # A root that has disappeared may be unmounted. Recreating it would make all runs appear
        # deleted.
        if create and not self.has_existed:
            make_directories(self.path, self.permission_mode)
        directory = Directory(self.path, permission_mode=self.permission_mode)
        self.has_existed = True
        return directory

    def open_run_directory(self, run_id: str, *, create: bool = False) -> Directory:
        """Return the run's directory. New files in it inherit the run's group permissions."""
        root = self.open(create=create)
        directory = root.open_subdirectory(run_id, create=create)
        meta_stat = directory.stat_entry(META_FILE)
        if meta_stat is not None:
            directory.inherit_sharing(meta_stat)
        else:
            _require_exact_name(root, run_id)
        return directory

    def build_missing_error(self) -> StorageError:
        return StorageError(errno.ENOENT, "the runs directory was removed or replaced", self.path)

    def build_not_found_error(self, run_id: str) -> RunNotFound:
        return RunNotFound(f"run {run_id!r} does not exist in {self.path}")

    @contextmanager
    def enter_run_directory(
        self, run_id: str, *, even_if_deleted: bool = False
    ) -> Iterator[Directory]:
        """Yield a run's directory, which may not contain a run yet.

        A missing file inside the block means that the run is being deleted, and raises
        `RunNotFound`.
        """
        check_run_id(run_id)
        with translate_os_errors(os.path.join(self.path, run_id)):
            with suppress(FileNotFoundError, NotADirectoryError):
                directory = self.open_run_directory(run_id)
                if even_if_deleted or not is_marked_as_deleted(directory):
                    yield directory
                    return
        raise self.build_not_found_error(run_id)

    def run_with_lock(self, directory: Directory, operation: Callable[[], T]) -> T:
        """Call `operation` under the directory's write lock, across threads and processes."""
        writer = threading.get_ident(), directory.path
        is_nested = writer in self._writing_threads
        deadline = time.monotonic() + LOCK_TIMEOUT_SECS
        backoff_secs = 0.0002
        try:
            self._writing_threads.add(writer)
            while True:
                lock_result = system.try_with_lock(directory.path, operation)
                if lock_result is not None:
                    return lock_result.result
                if is_nested:
                    raise InvalidArgument(
                        f"a signal handler cannot write to {directory.path} during another "
                        "write to it; set a flag in the handler, and save from the main loop"
                    )
                if time.monotonic() > deadline or not should_wait_for_locks.get():
                    raise TimedOut(
                        f"timed out after {LOCK_TIMEOUT_SECS:g} s: {directory.path} is locked "
                        "by another writer"
                    )
                backoff_secs = min(2 * backoff_secs, 0.01)
                time.sleep(backoff_secs)
        finally:
            self._writing_threads.discard(writer)
