"""Journal compaction in a run directory."""

import os

from leviath_persistence.codec.load import META_FILE, VIEWS
from leviath_persistence.commit.compaction import plan_compaction
from leviath_persistence.commit.views import ALL_PARTS, get_view_checksums
from leviath_persistence.store.blobs import read_upload_offsets, remove_blobs
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.disk.names import JOURNAL, UPLOADS
from leviath_persistence.store.reading.open_run import open_run
from leviath_persistence.store.saving.repair import replace_views
from leviath_persistence.store.saving.write import install_journal


def compact_journal(directory: Directory, max_file_bytes: int) -> None:
    """Compact the run's journal. The caller must hold the write lock."""
    run_id = os.path.basename(directory.path)
    with open_run(directory, max_file_bytes, ALL_PARTS) as run:
        stored_state = run.stored_state
        if not (stored_state.has_run or stored_state.is_owned_by_leviath):
            raise FileNotFoundError(directory / META_FILE)
        compaction = plan_compaction(run, run_id, read_upload_offsets(directory, max_file_bytes))
    if compaction is None:
        return
    state, journal, removed_blobs = compaction

    # Replace the journal last. After a crash, a retry needs the old one to find the blobs to
    # remove.
    stored_checksums = get_view_checksums(stored_state.views)
    stale_names = {
        name for name in VIEWS if stored_checksums.get(name) != state.checksums.get(name)
    }
    if stored_state.cancel_id:
        stale_names.discard(META_FILE)
    replace_views(directory, stored_state, state.files, stale_names)
    for name in VIEWS:
        directory.sync(name)  # Otherwise a power failure could restore a view with erased data.
    remove_blobs(directory, removed_blobs)
    directory.write_temp_files({JOURNAL: journal}, synced=[JOURNAL])
    install_journal(directory, stored_state, run_id)
    directory.remove(UPLOADS)  # Its offsets refer to the old journal.
    directory.sync()
