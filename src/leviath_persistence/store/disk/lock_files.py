"""Lock files that remain locked while user code runs."""

from io import FileIO

from leviath_persistence.store.disk import system
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store_base.fork_safety import register_for_fork


class LockFiles:
    """The lock files of one owner. The operating system releases them when the process exits."""

    def __init__(self) -> None:
        self.files_by_path: dict[str, FileIO] = {}

    def try_acquire(self, directory: Directory, name: str) -> bool:
        """Return False if another owner has the lock."""
        path = directory / name
        if path not in self.files_by_path:
            file = system.lock_file(path, directory.permission_mode)
            if file is None:
                return False
            self.files_by_path[path] = file
            directory.apply_permissions(file.fileno())
        return True

    def release(self, path: str) -> None:
        file = self.files_by_path.pop(path, None)  # A signal handler may have released it.
        if file is not None:
            system.unlock_file(file, path)


class ForkSafeLockFiles(LockFiles):
    """Lock files that a forked child does not retain after its parent exits.

    The child closes its inherited descriptors, which does not release the parent's locks.
    """

    def try_acquire(self, directory: Directory, name: str) -> bool:
        with register_for_fork(self):
            return super().try_acquire(directory, name)

    def close_inherited(self) -> None:
        while self.files_by_path:
            self.files_by_path.popitem()[1].close()
