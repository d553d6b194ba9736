"""Storage of a run's blobs in its directory."""

import os
import re

from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.disk.names import BLOBS, JOURNAL, UPLOADS

_UPLOAD = re.compile(rb"([0-9a-f]{64}) ([0-9]+)\n")


def store_blob(directory: Directory, sha256: str, data: bytes, max_file_bytes: int) -> None:
    """Write a blob durably. The caller must hold the write lock."""
    blobs = directory.open_subdirectory(BLOBS, create=True)
    journal = directory.stat_entry(JOURNAL)
    if journal and blobs.stat_entry(sha256):
        # Record the upload, so that compaction retains the blob for an entry that is not yet saved.
        directory.append(UPLOADS, f"{sha256} {journal.st_size}\n".encode(), max_file_bytes)
        directory.sync(UPLOADS)
        directory.sync()
    if not blobs.has_content(sha256, data):
        # Write the temporary file in the run directory, which is cleaned up after a crash.
        directory.write_temp_files({sha256: data}, synced=[sha256])
        directory.rename_temp_file(sha256, into=blobs)
    blobs.sync()


def list_stored_blobs(directory: Directory) -> set[str]:
    return (
        set(os.listdir(directory.open_subdirectory(BLOBS).path))
        if directory.stat_entry(BLOBS)
        else set()
    )


def read_upload_offsets(directory: Directory, max_file_bytes: int) -> dict[str, int]:
    """Return the journal's size at each stored blob's last repeated upload, or 0."""
    file_data = directory.read(UPLOADS, max_file_bytes)
    lines = _UPLOAD.findall(file_data[0]) if file_data else []
    offsets = {sha256.decode(): int(size) for sha256, size in lines}
    return {name: offsets.get(name, 0) for name in list_stored_blobs(directory)}


def remove_blobs(directory: Directory, names: set[str]) -> None:
    if names:
        blobs = directory.open_subdirectory(BLOBS)
        for name in names:
            blobs.remove(name)
        blobs.sync()
