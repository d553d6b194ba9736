"""Repair of stale views from the journal, for readers such as Leviath that use only the views."""

from collections.abc import Iterable, Mapping

from leviath_persistence.codec.dump import dump_views
from leviath_persistence.codec.load import META_FILE, VIEWS
from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.commit.views import ALL_PARTS
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.reading.open_run import open_run


def repair_views(directory: Directory, max_file_bytes: int) -> None:
    """Rewrite the run's stale views. The caller must hold the write lock."""
    with open_run(directory, max_file_bytes, ALL_PARTS) as run:
        if not run.stored_state.stale_views:
            return
        files = dump_views(run.build_snapshot())
    replace_views(directory, run.stored_state, files, run.stored_state.stale_views)


def replace_views(
    directory: Directory,
    stored_state: StoredRunState,
    files: Mapping[str, bytes],
    names: Iterable[str],
) -> None:
    """Durably replace each view in `names` with its content in `files`, or remove it."""
    for name in sorted(names, key=VIEWS.index):
        if name not in files:
            directory.remove(name)
            continue
        directory.write_temp_files({name: files[name]}, synced=[name])
        # Leviath takes no lock, and may have cancelled the run since `stored_state` was read.
        if name != META_FILE or directory.get_signature(name) == stored_state.meta_signature:
            directory.rename_temp_file(name)
    directory.remove_temp_files()
    directory.sync()
