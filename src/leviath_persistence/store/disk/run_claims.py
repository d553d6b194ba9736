"""Claims, which mark the runs of a live dispatcher.

A host locks one file, `<prefix><id>.lock`, and creates an empty file for each claimed run in the
directory `<prefix><id>`. Claims are valid only while that lock is held, so they need no timeout.
"""

import os
import shutil
from contextlib import suppress

from leviath_persistence.core.process import generate_random_id
from leviath_persistence.errors import translate_os_errors
from leviath_persistence.store.disk import system
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.disk.lock_files import ForkSafeLockFiles
from leviath_persistence.store.disk.names import DISPATCHER_PREFIX
from leviath_persistence.store.disk.runs_directory import RunsDirectory
from leviath_persistence.store_base.ids import hash_name

_LOCK_SUFFIX = ".lock"


class RunClaims:
    def __init__(self, root: RunsDirectory) -> None:
        self._root = root
        self._name = DISPATCHER_PREFIX + generate_random_id()
        self._lock_files = ForkSafeLockFiles()

    def add(self, run_id: str) -> str:
        """Claim a run, and return the path to pass to `remove_claim`."""
        with translate_os_errors(self._root.path):
            root = self._root.open(create=True)
            # Lock first, because a claims directory without a locked file is removed as abandoned.
            self._lock_files.try_acquire(root, self._name + _LOCK_SUFFIX)
            with suppress(FileExistsError):
                os.mkdir(root / self._name, root.permission_mode)
                root.apply_permissions(root / self._name)
            # Use a unique name, because an earlier claim on the run may not have been removed yet.
            path = os.path.join(root / self._name, f"{hash_name(run_id)}.{generate_random_id()}")
            system.open_file(path, "x", root.permission_mode).close()
            return path

    def close(self) -> None:
        for lock_path in list(self._lock_files.files_by_path):
            shutil.rmtree(lock_path.removesuffix(_LOCK_SUFFIX), ignore_errors=True)
            with suppress(OSError):
                self._lock_files.release(lock_path)


def remove_claim(path: str) -> None:
    with suppress(OSError):  # The claim then lasts until the lane is closed.
        os.unlink(path)


def find_claimed_hashes(root: Directory) -> set[str]:
    """Return the `hash_name` of each claimed run id, and remove the claims of dead processes."""
    hashes: set[str] = set()
    for name in os.listdir(root.path):
        if not name.startswith(DISPATCHER_PREFIX) or name.endswith(_LOCK_SUFFIX):
            continue
        # The host may be exiting, or may belong to another user, whose runs are also unreadable.
        with suppress(FileNotFoundError, PermissionError):
            if system.is_locked(root / name + _LOCK_SUFFIX):
                hashes.update(claim.partition(".")[0] for claim in os.listdir(root / name))
            else:
                shutil.rmtree(root / name, ignore_errors=True)
                with suppress(OSError):
                    os.unlink(root / name + _LOCK_SUFFIX)
    return hashes
