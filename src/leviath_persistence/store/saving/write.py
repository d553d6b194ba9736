"""Execution of a write plan under the write lock: write temporary files, append, sync, rename.

The append commits the transaction. If the renames then fail, readers recover the views from the
journal. Leviath takes no lock, so its changes are checked for after each sync.
"""

import os
from contextlib import suppress

from leviath_persistence.codec.load import META_FILE
from leviath_persistence.commit.conflict_rules import CANCELLED, DELETED, OWNED_BY_LEVIATH
from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.models.generated import RunStatus
from leviath_persistence.store.disk import system
from leviath_persistence.store.disk.directory import (
    Directory,
    open_regular_file,
    write_all,
)
from leviath_persistence.store.disk.names import JOURNAL
from leviath_persistence.store.disk.signatures import FileSignature
from leviath_persistence.store.reading.open_run import open_run
from leviath_persistence.store.saving.write_plan import WritePlan


def write_save(
    directory: Directory, max_file_bytes: int, stored_state: StoredRunState, plan: WritePlan
) -> FileSignature:
    """Execute `plan`, and return the signature of the new `meta.json`."""
    directory.write_temp_files(plan.views, synced=plan.synced)
    meta_signature = directory.get_temp_signature(META_FILE)
    for name in plan.synced - plan.views.keys() - {JOURNAL}:
        directory.sync(name)

    if stored_state.journal_end == 0:
        _create_journal(directory, max_file_bytes, stored_state, plan)
    elif plan.records:
        _append_to_journal(directory, max_file_bytes, stored_state, plan)
    elif JOURNAL in plan.synced:
        directory.sync(JOURNAL)

    for name in plan.views:
        if name == META_FILE:
            _check_concurrent_changes(directory, max_file_bytes, stored_state, plan)
        directory.rename_temp_file(name)
    for name in stored_state.views.keys() - plan.transaction.files.keys():
        directory.remove(name)
    if META_FILE in plan.synced:
        directory.sync()
    return meta_signature


def _append_to_journal(
    directory: Directory, max_file_bytes: int, stored_state: StoredRunState, plan: WritePlan
) -> None:
    file, stat_result = open_regular_file(directory / JOURNAL, "a")
    with file:
        if stat_result.st_size != stored_state.journal_size:
            raise OWNED_BY_LEVIATH.build_error(plan.transaction.snapshot.meta.run_id)
        try:
            if stat_result.st_size > stored_state.journal_end:
                file.truncate(stored_state.journal_end)  # Discard a torn write.
            write_all(file, plan.records)
            if JOURNAL in plan.synced:
                system.sync_file(file.fileno())
            _check_concurrent_changes(directory, max_file_bytes, stored_state, plan)
        except BaseException:
            with suppress(OSError):
                # If the file is longer, Leviath has appended records, which must be preserved.
                if os.fstat(file.fileno()).st_size <= stored_state.journal_end + len(plan.records):
                    file.truncate(stored_state.journal_end)
            raise


def _create_journal(
    directory: Directory, max_file_bytes: int, stored_state: StoredRunState, plan: WritePlan
) -> None:
    directory.write_temp_files({JOURNAL: plan.records}, synced=plan.synced)
    _check_concurrent_changes(directory, max_file_bytes, stored_state, plan)
    install_journal(directory, stored_state, plan.transaction.snapshot.meta.run_id)
    if JOURNAL in plan.synced and stored_state.has_run:
        directory.sync()  # Otherwise a power failure could leave mixed views and no journal.


def install_journal(directory: Directory, stored_state: StoredRunState, run_id: str) -> None:
    """Rename the temporary journal into place, unless Leviath has written to the journal."""
    stat_result = directory.stat_entry(JOURNAL)
    if stat_result and stat_result.st_size != stored_state.journal_size:
        raise OWNED_BY_LEVIATH.build_error(run_id)
    directory.rename_temp_file(JOURNAL)


def _check_concurrent_changes(
    directory: Directory, max_file_bytes: int, stored_state: StoredRunState, plan: WritePlan
) -> None:
    """Raise if Leviath has resumed, deleted or cancelled the run since `stored_state` was read."""
    signature = directory.get_signature(META_FILE)
    if signature == stored_state.meta_signature:
        return
    local_meta = plan.transaction.snapshot.meta
    if signature is None:
        raise DELETED.build_error(local_meta.run_id)
    with open_run(directory, max_file_bytes) as run:
        current_state = run.stored_state
    if current_state.is_owned_by_leviath:
        raise OWNED_BY_LEVIATH.build_error(local_meta.run_id)
    is_cancelled = (
        current_state.meta is not None and current_state.meta.status is RunStatus.CANCELLED
    )
    if is_cancelled and local_meta.status is not RunStatus.CANCELLED:
        raise CANCELLED.build_error(local_meta.run_id)
