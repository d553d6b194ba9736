"""File operations within one directory. No operation follows a symbolic link."""

import errno
import os
import stat
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from io import FileIO

from leviath_persistence.errors import StorageError, check_size
from leviath_persistence.store.disk import system
from leviath_persistence.store.disk.names import TEMP_FILE_PREFIX
from leviath_persistence.store.disk.signatures import FileSignature, get_file_signature

# The requested permission bits, before the umask. On Windows, Python 3.11.10, 3.12.4 and later give
# a directory with mode 0o700 an owner-only ACL, and ignore any other mode.
PRIVATE = 0o700
SHARED_WITH_GROUP = 0o770


def _build_link_error(path: str) -> StorageError:
    cause = "is a symbolic link, which is not followed inside a runs directory"
    return StorageError(errno.ELOOP, cause, path)


def open_regular_file(
    path: str, mode: str = "r", follow_links: bool = False, permission_mode: int = PRIVATE
) -> tuple[FileIO, os.stat_result]:
    """Open a regular file, and return it with its `stat` result."""
    try:
        file = system.open_file(path, mode, permission_mode, follow_links)
    except OSError as error:
        if error.errno == errno.ELOOP and not follow_links:
            raise _build_link_error(path) from None
        raise
    stat_result = os.fstat(file.fileno())
    if not stat.S_ISREG(stat_result.st_mode):
        file.close()
        raise StorageError(errno.EINVAL, "not a regular file", path)
    return file, stat_result


def read_file(
    path: str, max_file_bytes: int, follow_links: bool = False
) -> tuple[bytes, os.stat_result]:
    """Return a file's content, and its `stat` result from before the read."""
    file, stat_result = open_regular_file(path, follow_links=follow_links)
    with file:
        check_size(stat_result.st_size, max_file_bytes, path)
        data = file.read(stat_result.st_size + 1)  # One system call, whereas `readall` makes four.
        if len(data) != stat_result.st_size:
            data += file.readall()
        return data, stat_result


def write_all(file: FileIO, data: bytes) -> None:
    remaining_data = memoryview(data)
    while remaining_data:
        remaining_data = remaining_data[file.write(remaining_data) :]


def make_directories(path: str, permission_mode: int) -> None:
    """Like `os.makedirs`, but apply `permission_mode` to every created directory."""
    parent = os.path.dirname(path)
    if not os.path.isdir(path) and parent != path:
        make_directories(parent, permission_mode)
        Directory(parent, permission_mode=permission_mode).make_directory(os.path.basename(path))


class Directory:
    """A directory that existed, and was not a link, when this object was created."""

    __slots__ = ("group_id", "path", "permission_mode", "stat_result")

    def __init__(
        self,
        path: str,
        stat_result: os.stat_result | None = None,
        permission_mode: int = PRIVATE,
        group_id: int | None = None,
    ) -> None:
        self.path = path
        self.permission_mode = permission_mode
        """The permission bits for new entries."""
        self.group_id = group_id
        """If set, new entries get this group, and `permission_mode` regardless of the umask."""
        self.stat_result = stat_result or os.stat(path)
        if not stat.S_ISDIR(self.stat_result.st_mode):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)

    def __truediv__(self, name: str) -> str:
        return f"{self.path}{os.sep}{name}"

    def open_subdirectory(self, name: str, *, create: bool = False) -> "Directory":
        if create and self.stat_entry(name) is None:
            self.make_directory(name)
        stat_result = os.lstat(self / name)
        if system.is_link(stat_result):
            raise _build_link_error(self / name)
        return Directory(self / name, stat_result, self.permission_mode, self.group_id)

    def make_directory(self, name: str) -> None:
        """Create a subdirectory durably, unless it already exists."""
        with suppress(FileExistsError):
            os.mkdir(self / name, self.permission_mode)
            self.apply_permissions(self / name)
            self.sync()

    def inherit_sharing(self, reference: os.stat_result) -> None:
        """Make new entries as accessible to a group as the file or directory `reference` is."""
        group_bits = system.get_group_bits(reference)
        if group_bits is not None:
            self.permission_mode = PRIVATE | group_bits
            self.group_id = reference.st_gid if group_bits else None

    def apply_permissions(self, target: int | str) -> None:
        """Set the owner and sharing of a new entry: a file descriptor, or a directory's path."""
        system.inherit_owner(target, self.stat_result)
        if self.group_id is not None:
            system.share_with_group(target, self.group_id, self.permission_mode)

    def stat_entry(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(self / name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def get_signature(self, name: str) -> FileSignature | None:
        stat_result = self.stat_entry(name)
        return None if stat_result is None else get_file_signature(stat_result)

    def read(self, name: str, max_file_bytes: int) -> tuple[bytes, FileSignature] | None:
        """Return a file's content and signature, or None if it does not exist."""
        try:
            data, stat_result = read_file(self / name, max_file_bytes)
        except FileNotFoundError:
            return None
        return data, get_file_signature(stat_result)

    def has_prefix(self, name: str, prefix: bytes) -> bool:
        with suppress(FileNotFoundError), open_regular_file(self / name)[0] as file:
            return file.read(len(prefix)) == prefix
        return False

    def has_content(self, name: str, data: bytes) -> bool:
        """Return whether the file `name` contains exactly `data`."""
        stat_result = self.stat_entry(name)
        if stat_result is None or stat_result.st_size != len(data):
            return False
        with suppress(OSError), open_regular_file(self / name)[0] as file:
            return file.readall() == data
        return False

    def write_temp_files(self, files: Mapping[str, bytes], synced: Collection[str]) -> None:
        """Write `files` under temporary names. The caller must hold the write lock."""
        with ExitStack() as cleanup:
            descriptors_to_sync = []
            for name, data in files.items():
                path = self / (TEMP_FILE_PREFIX + name)
                file = cleanup.enter_context(system.open_file(path, "x", self.permission_mode))
                self.apply_permissions(file.fileno())
                if name in synced:
                    descriptors_to_sync.append(file.fileno())
                else:
                    system.preallocate_file(file.fileno(), len(data))
                write_all(file, data)
            # Sync after all writes, so that the first sync also flushes most of the other files.
            for fd in descriptors_to_sync:
                system.sync_file(fd)

    def get_temp_signature(self, name: str) -> FileSignature:
        return get_file_signature(os.lstat(self / (TEMP_FILE_PREFIX + name)))

    def rename_temp_file(self, name: str, into: "Directory | None" = None) -> None:
        system.retry_on_sharing_violation(
            lambda: os.replace(self / (TEMP_FILE_PREFIX + name), (into or self) / name)
        )

    def remove(self, name: str) -> None:
        if self.stat_entry(name):
            system.retry_on_sharing_violation(lambda: os.unlink(self / name))

    def remove_temp_files(self) -> None:
        """Remove all temporary files. The caller must hold the write lock."""
        for name in os.listdir(self.path):
            if name.startswith(TEMP_FILE_PREFIX):
                with suppress(FileNotFoundError):
                    os.unlink(self / name)

    def copy_subdirectory(
        self,
        name: str,
        target: "Directory",
        should_copy: Callable[[str], object],
        max_file_bytes: int,
    ) -> None:
        """Durably copy the files selected by `should_copy` from subdirectory `name`, if any."""
        if self.stat_entry(name) is None:
            return
        source = self.open_subdirectory(name)
        destination = target.open_subdirectory(name, create=True)
        for entry_name in os.listdir(source.path):
            stat_result = source.stat_entry(entry_name)
            if stat_result and stat.S_ISDIR(stat_result.st_mode):
                source.copy_subdirectory(entry_name, destination, should_copy, max_file_bytes)
            elif should_copy(entry_name):
                data, _ = read_file(source / entry_name, max_file_bytes)
                destination.write_temp_files({entry_name: data}, synced=[entry_name])
                destination.rename_temp_file(entry_name)
        destination.sync()

    def append(self, name: str, data: bytes, max_file_bytes: int) -> None:
        """Append all of `data` or nothing, so that a retry cannot duplicate any of it."""
        file, stat_result = open_regular_file(
            self / name, "a", permission_mode=self.permission_mode
        )
        with file:
            self.apply_permissions(file.fileno())
            check_size(stat_result.st_size + len(data), max_file_bytes, self / name)
            try:
                write_all(file, data)
            except OSError:
                file.truncate(stat_result.st_size)
                raise

    def sync(self, name: str | None = None) -> None:
        """Sync the file `name` if it exists, or the directory itself if `name` is None."""
        if name is None:
            return system.sync_directory(self.path)
        with (
            suppress(FileNotFoundError),
            open_regular_file(self / name, system.SYNC_MODE)[0] as file,
        ):
            system.sync_file(file.fileno())
