"""The lock that `hold` acquires. It is separate from the write lock, so that its owner can save.

A waiter first acquires the waiter lock, and holds it while polling. Otherwise a busy process could
starve the waiter by reacquiring the run immediately after each release.
"""

import os
from contextlib import suppress
from typing import Self

from leviath_persistence.errors import translate_os_errors
from leviath_persistence.store.disk import system
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.disk.lock_files import LockFiles
from leviath_persistence.store.disk.names import HOLD_LOCK_FILE, WAITER_LOCK_FILE
from leviath_persistence.store.disk.runs_directory import RunsDirectory


def is_held(run_directory: Directory) -> bool:
    """Return whether a `RunLock` is held.

    None can be acquired while the caller has the write lock.
    """
    return system.is_locked(run_directory / HOLD_LOCK_FILE)


class RunLock:
    def __init__(self, root: RunsDirectory, run_id: str, lock_files: LockFiles) -> None:
        self._root = root
        self._run_id = run_id
        self._directory_path = os.path.join(root.path, run_id)
        self._lock_files = lock_files

    def try_acquire(self, create: bool = False) -> bool:
        """Try to acquire the lock, creating the directory if `create` is set.

        Always call `release`.
        """
        if not create:
            with self._root.enter_run_directory(self._run_id) as directory:
                return self._acquire_locks(directory)
        with translate_os_errors(self._directory_path):
            self._root.open(create=True)
            with suppress(FileNotFoundError):  # The previous owner removed the directory.
                return self._acquire_locks(self._root.open_run_directory(self._run_id, create=True))
        return False

    def _acquire_locks(self, directory: Directory) -> bool:
        for name in (WAITER_LOCK_FILE, HOLD_LOCK_FILE):
            if not self._lock_files.try_acquire(directory, name):
                return False
        # `prune` may have seen the run as not held. It then holds the write lock until it finishes.
        if system.try_with_lock(directory.path, lambda: None) is None:
            return False
        self._lock_files.release(directory / WAITER_LOCK_FILE)
        return True

    def release(self) -> None:
        locked_paths = list(self._lock_files.files_by_path)
        with suppress(OSError):
            for path in reversed(locked_paths):
                self._lock_files.release(path)
            if locked_paths:
                os.rmdir(self._directory_path)  # This succeeds only if the directory is empty.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.release()
