"""Platform-specific file operations for Windows, macOS and other POSIX systems.

Both branches define the same functions. The POSIX branch has their docstrings.
"""

import errno
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class LockResult(NamedTuple, Generic[T]):
    """Wraps the result of a locked operation, which may itself be None."""

    result: T


LOCK_FILE = ".lp-lock"
"""Windows cannot lock a directory, so this file exists for the duration of a write."""

if sys.platform == "win32":
    import ctypes
    import msvcrt
    import time
    from ctypes import wintypes

    SYNC_MODE = "r+"

    _SHARING_VIOLATION_TIMEOUT_SECS = 5.0
    _GENERIC_WRITE = 0x40000000
    _SHARE_ALL = 7
    _OPEN_EXISTING = 3
    _FILE_FLAG_BACKUP_SEMANTICS = 0x02000000

    def is_link(stat_result: os.stat_result) -> bool:
        link_tags = stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT
        return stat_result.st_reparse_tag in link_tags

    def is_real_directory(entry: os.DirEntry[str]) -> bool:
        return entry.is_dir() and not is_link(entry.stat(follow_symlinks=False))

    def retry_on_sharing_violation(operation: Callable[[], T]) -> T:
        """Windows cannot replace an open file, or open a file that is being replaced."""
        deadline = time.monotonic() + _SHARING_VIOLATION_TIMEOUT_SECS
        while time.monotonic() < deadline:
            with suppress(PermissionError):
                return operation()
            time.sleep(0.002)
        return operation()

    def open_file(path: str, mode: str, permission_mode: int, follow_links: bool = False) -> FileIO:
        with suppress(FileNotFoundError):
            stat_result = os.stat(path, follow_symlinks=follow_links)
            if is_link(stat_result):
                raise OSError(errno.ELOOP, "a link", path)
            if stat.S_ISDIR(stat_result.st_mode):
                raise OSError(errno.EISDIR, "not a regular file", path)
        return retry_on_sharing_violation(lambda: FileIO(path, mode))

    def preallocate_file(fd: int, size: int) -> None:
        """Do nothing: Windows has no equivalent call."""

    def sync_file(fd: int) -> None:
        os.fsync(fd)

    def sync_directory(path: str) -> None:
        # On Windows, `os.open` cannot open a directory.
        create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
        create_file.restype = wintypes.HANDLE
        handle = create_file(
            path,
            _GENERIC_WRITE,
            _SHARE_ALL,
            None,
            _OPEN_EXISTING,
            _FILE_FLAG_BACKUP_SEMANTICS,
            None,
        )
        if handle != wintypes.HANDLE(-1).value:
            fd = msvcrt.open_osfhandle(handle, os.O_WRONLY)
            try:
                with suppress(OSError):  # Windows may not support syncing a directory.
                    os.fsync(fd)
            finally:
                os.close(fd)

    def inherit_owner(target: int | str, directory_stat: os.stat_result) -> None:
        """Do nothing: new files inherit their directory's ACL."""

    def get_group_bits(stat_result: os.stat_result) -> int | None:
        return None

    def share_with_group(target: int | str, group_id: int, permission_mode: int) -> None:
        """Do nothing: Windows has no group permission bits."""

    def is_locked(path: str) -> bool:
        # An open file cannot be renamed, even to its own name.
        try:
            os.rename(path, path)
        except FileNotFoundError:
            return False
        except PermissionError:
            return True
        return False

    def lock_file(path: str, permission_mode: int) -> FileIO | None:
        with suppress(OSError):
            os.unlink(path)
        with suppress(FileExistsError, PermissionError):
            return FileIO(path, "x")
        return None

    def unlock_file(file: FileIO, path: str) -> None:
        file.close()
        with suppress(OSError):
            os.unlink(path)

    def try_with_lock(directory: str, operation: Callable[[], T]) -> LockResult[T] | None:
        # An open file cannot be deleted, so a deletable lock file was left by a dead writer.
        path = os.path.join(directory, LOCK_FILE)
        is_acquired = False
        try:
            with suppress(OSError):
                os.unlink(path)
            with open(path, "xb"):
                is_acquired = True
                return LockResult(operation())
        except (FileExistsError, PermissionError):
            if is_acquired:
                raise
            return None
        finally:
            with suppress(OSError):
                os.unlink(path)

else:
    import fcntl
    from contextlib import ExitStack

    SYNC_MODE = "r"
    """The open mode that `sync_file` requires."""

    # The errors by which file systems, mainly network shares, report that they cannot sync a
    # directory.
    _UNSUPPORTED_SYNC_ERRNOS = frozenset(
        getattr(errno, name) for name in ("EINVAL", "EBADF", "ENOTSUP", "ENOSYS", "EACCES", "EPERM")
    )

    def is_link(stat_result: os.stat_result) -> bool:
        return stat.S_ISLNK(stat_result.st_mode)

    def is_real_directory(entry: os.DirEntry[str]) -> bool:
        return entry.is_dir(follow_symlinks=False)

    def retry_on_sharing_violation(operation: Callable[[], T]) -> T:
        return operation()

    def open_file(path: str, mode: str, permission_mode: int, follow_links: bool = False) -> FileIO:
        """Open without blocking on a FIFO. A link fails with ELOOP unless `follow_links` is set."""
        extra_flags = os.O_NONBLOCK | (0 if follow_links else os.O_NOFOLLOW)
        file_mode = permission_mode & 0o666  # Only directories need the execute bits.
        return FileIO(
            path, mode, opener=lambda name, flags: os.open(name, flags | extra_flags, file_mode)
        )

    def preallocate_file(fd: int, size: int) -> None:
        """Allocate a new file's blocks. Otherwise ext4 flushes the file when it is renamed."""
        if sys.platform == "linux":
            with suppress(OSError):  # If the disk is full, the write reports it.
                os.posix_fallocate(fd, 0, size)

    def sync_file(fd: int) -> None:
        if sys.platform == "darwin":
            # On macOS, `fsync` does not flush the drive's cache.
            try:
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                    raise
        os.fsync(fd)

    def sync_directory(path: str) -> None:
        try:
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                sync_file(fd)
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno not in _UNSUPPORTED_SYNC_ERRNOS:
                raise

    def inherit_owner(target: int | str, directory_stat: os.stat_result) -> None:
        """As root, chown `target` to the directory's owner, who must be able to read it."""
        if directory_stat.st_uid != 0 and os.geteuid() == 0:
            with suppress(PermissionError):  # Some mounts have a fixed owner.
                if isinstance(target, int):
                    os.fchown(target, directory_stat.st_uid, directory_stat.st_gid)
                else:
                    os.lchown(target, directory_stat.st_uid, directory_stat.st_gid)

    def get_group_bits(stat_result: os.stat_result) -> int | None:
        """Return the group's permission bits, as for a directory. None means not applicable."""
        group_bits = stat_result.st_mode & (stat.S_IRGRP | stat.S_IWGRP)
        return group_bits | stat.S_IXGRP if group_bits else 0

    def share_with_group(target: int | str, group_id: int, permission_mode: int) -> None:
        """Set the group and mode of a file descriptor, or of the directory at a path."""
        with ExitStack() as cleanup, suppress(PermissionError):  # Another user may own it.
            if isinstance(target, int):
                fd = target
                mode = permission_mode & 0o666
            else:
                fd = os.open(target, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                cleanup.callback(os.close, fd)
                mode = permission_mode | os.fstat(fd).st_mode & stat.S_ISGID
            os.fchown(fd, -1, group_id)
            os.fchmod(fd, mode)

    def is_locked(path: str) -> bool:
        """Return whether `lock_file` has locked `path`. This works on a full disk."""
        try:
            with open_file(path, "r", 0) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def _is_file_at_path(file: FileIO, path: str) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(file.fileno()), os.lstat(path))
        return False

    def lock_file(path: str, permission_mode: int) -> FileIO | None:
        """Create and lock a file until `unlock_file` or process exit.

        Return None if it is locked.
        """
        with ExitStack() as cleanup, suppress(BlockingIOError):
            file = cleanup.enter_context(open_file(path, "a", permission_mode))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_file_at_path(file, path):
                cleanup.pop_all()
                return file
        return None

    def unlock_file(file: FileIO, path: str) -> None:
        with file:
            if _is_file_at_path(file, path):
                os.unlink(path)

    def try_with_lock(directory: str, operation: Callable[[], T]) -> LockResult[T] | None:
        """Call `operation` with the directory's write lock, or return None if the lock is held.

        This is not a context manager, because a KeyboardInterrupt could then leak the lock.
        """
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            try:
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return None
                is_same_directory = os.path.samestat(os.fstat(fd), os.lstat(directory))
                return LockResult(operation()) if is_same_directory else None
            finally:
                # Closing does not release the lock if a forked child has inherited the descriptor.
                fcntl.flock(fd, fcntl.LOCK_UN)
        finally:
            os.close(fd)
