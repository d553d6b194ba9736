"""Writing of a run that is copied from another store."""

from collections.abc import Callable

from leviath_persistence.codec.load import VIEWS
from leviath_persistence.commit.archives import RunArchive, find_erased_blobs, require_ancestor
from leviath_persistence.commit.views import ALL_PARTS
from leviath_persistence.errors import check_size
from leviath_persistence.store.blobs import read_upload_offsets, remove_blobs, store_blob
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.disk.names import JOURNAL, UPLOADS
from leviath_persistence.store.reading.open_run import open_run
from leviath_persistence.store.saving.repair import replace_views
from leviath_persistence.store.saving.write import install_journal


def install_archive(
    directory: Directory,
    max_file_bytes: int,
    archive: RunArchive,
    read_blob: Callable[[str], bytes],
) -> None:
    """Create or update the run from `archive`. The caller must hold the write lock."""
    upload_offsets = read_upload_offsets(directory, max_file_bytes)
    with open_run(directory, max_file_bytes, ALL_PARTS) as run:
        stored_state = run.stored_state
        require_ancestor(stored_state, archive)
        erased_blobs = find_erased_blobs(run, upload_offsets, archive)
    remove_blobs(directory, erased_blobs)
    for sha256 in archive.upload_offsets.keys() - upload_offsets.keys():
        data = read_blob(sha256)
        check_size(len(data), max_file_bytes, f"the blob {sha256}")
        store_blob(directory, sha256, data, max_file_bytes)

    # The journal commits the update. After a crash, readers recover stale views from it.
    if archive.journal:
        directory.write_temp_files({JOURNAL: archive.journal}, synced=[JOURNAL])
        install_journal(directory, stored_state, archive.meta.run_id)
        directory.remove(UPLOADS)
    replace_views(directory, stored_state, archive.files, VIEWS)
