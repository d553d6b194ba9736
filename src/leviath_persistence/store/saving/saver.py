"""Saves, and the other writes that need a run's write lock.

`Saver._save_locked` has the three steps of a save, which docs/architecture.md describes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from leviath_persistence.codec.load import META_FILE
from leviath_persistence.commit.answers import build_answer_missing_error
from leviath_persistence.commit.archives import RunArchive, check_archive_size
from leviath_persistence.commit.committer import Committer
from leviath_persistence.commit.conflict_rules import (
    OWNED_BY_LEVIATH,
    Conflict,
    SaveDecision,
)
from leviath_persistence.commit.plan import EncodedSnapshot
from leviath_persistence.commit.views import ALL_PARTS
from leviath_persistence.core.change_tracking.lineage import VersionToken
from leviath_persistence.core.snapshot import (
    Snapshot,
    get_lineage,
    get_predecessors,
)
from leviath_persistence.errors import (
    AnswerMissing,
    FileTooLarge,
    InvalidDocument,
    RunCancelled,
    RunNotFound,
    UnsupportedFormat,
    translate_os_errors,
)
from leviath_persistence.store.deletion.deleting import finish_deletion, remove_abandoned_locks
from leviath_persistence.store.deletion.tombstones import was_deleted_since
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.disk.runs_directory import RunsDirectory, get_directory_id
from leviath_persistence.store.disk.signatures import FileSignature
from leviath_persistence.store.reading.open_run import open_run
from leviath_persistence.store.saving.archives import install_archive
from leviath_persistence.store.saving.queued import QueuedSaves
from leviath_persistence.store.saving.write import write_save
from leviath_persistence.store.saving.write_plan import plan_writes
from leviath_persistence.store_base.ids import check_run_id

INVALID_SNAPSHOT_ERRORS = AnswerMissing, FileTooLarge, InvalidDocument, UnsupportedFormat
"""A save raises these for one snapshot of a group, though the others may be valid."""


class _LastCommit(NamedTuple):
    """An agent's last commit, which a dispatcher uses to detect a cancel."""

    snapshot: Snapshot
    meta_signature: FileSignature


class Saver:
    """Performs the writes of one directory store."""

    def __init__(self, root: RunsDirectory, committer: Committer) -> None:
        self.queued_saves = QueuedSaves()
        self._root = root
        self._committer = committer
        self._last_commits = WeakKeyDictionary[VersionToken, _LastCommit]()

    def save(self, snapshot: Snapshot, always_sync: bool) -> None:
        new = self._committer.encode_snapshot(snapshot)
        meta = snapshot.meta
        if meta.final_output and snapshot.answer is None:
            if not self._has_run_directory(meta.run_id):
                raise build_answer_missing_error(meta)
        predecessors = get_predecessors(snapshot)
        if predecessors is None and (queued := self.queued_saves.find_predecessors(snapshot)):
            # The lane reports a rejected queued snapshot, which must not fail this save.
            with suppress(RunCancelled, *INVALID_SNAPSHOT_ERRORS):
                return self._save_group(queued, new, always_sync)
        self._save_group(predecessors or (), new, always_sync)

    def _save_group(
        self, predecessors: Sequence[Snapshot], new: EncodedSnapshot, always_sync: bool
    ) -> None:
        run_id = new.snapshot.meta.run_id
        was_stored_here = self._was_stored_here(new.snapshot)
        missing_run_decision = self._committer.decide_missing_run(run_id, was_stored_here)
        with self._enter_writable_directory(run_id, missing_run_decision) as directory:
            operation = partial(self._save_locked, directory, predecessors, new, always_sync)
            self._root.run_with_lock(directory, operation)

    def _was_stored_here(self, snapshot: Snapshot) -> bool:
        lineage = get_lineage(snapshot)
        if self._committer.get_version_token(lineage) is not None:
            return True
        return was_deleted_since(self._root, snapshot.meta, lineage.created_ns)

    def _save_locked(
        self,
        directory: Directory,
        predecessors: Sequence[Snapshot],
        new: EncodedSnapshot,
        always_sync: bool,
    ) -> None:
        """Commit `predecessors` and then `new`, with one append and one sync."""
        with _clean_temp_files(directory):
            # 1. Read the stored state.
            with open_run(directory, self._root.max_file_bytes, ALL_PARTS) as run:
                # 2. Decide and plan. This may read the journal, so it must still be open.
                was_stored_here = self._was_stored_here(new.snapshot)
                plan = self._committer.plan_save(run, predecessors, new, was_stored_here)
            if plan is None:
                return

            # 3. Write.
            stored_state = run.stored_state
            root = self._root.open()
            if not stored_state.has_run and always_sync:
                root.sync()  # The directory's creator may not have synced the root.
            writes = plan_writes(stored_state, plan, always_sync)
            meta_signature = write_save(directory, self._root.max_file_bytes, stored_state, writes)
        if commit := self._committer.record_commit(plan.transaction):
            version_token, state = commit
            self._last_commits[version_token] = _LastCommit(state, meta_signature)
            self.record_root(state.meta.run_id, root)

    def record_root(self, run_id: str, root: Directory) -> None:
        """Record where a loaded or saved run is, to distinguish a deletion from an unmount."""
        if registration := self._committer.registrations.get(run_id):
            registration.root_identity = get_directory_id(root)

    def get_snapshot_to_repeat(self, latest: Snapshot) -> Snapshot | None:
        """Return the last committed snapshot of `latest`'s agent, if `meta.json` has changed since.

        Saving it again clears an interrupted status, and raises a conflict after a cancel or
        another writer's commit.
        """
        run_id = latest.meta.run_id
        lineage = get_lineage(latest)
        version_token = self._committer.get_version_token(lineage)
        last_commit = self._last_commits.get(version_token) if version_token else None
        if version_token is None or last_commit is None or self._committer.is_taken_over(run_id):
            return None
        with suppress(OSError):
            if (
                Directory(self._root.path).get_signature(f"{run_id}/{META_FILE}")
                == last_commit.meta_signature
            ):
                return None
        return replace(
            last_commit.snapshot, lineage=replace(lineage, snapshot_ids=version_token.saved_ids)
        )

    # Other writes

    def write_auxiliary_files(self, run_id: str, write: Callable[[Directory], None]) -> None:
        """Call `write` with the write lock, to add blobs or logs. The run need not be saved yet."""
        check_run_id(run_id)
        was_stored_here = run_id in self._committer.registrations
        missing_run_decision = self._committer.decide_missing_run(run_id, was_stored_here)

        def write_locked() -> None:
            with _clean_temp_files(directory):
                with open_run(directory, self._root.max_file_bytes) as run:
                    stored_state = run.stored_state
                if stored_state.is_owned_by_leviath:
                    raise OWNED_BY_LEVIATH.build_error(run_id)
                if not stored_state.has_run:
                    if isinstance(missing_run_decision, Conflict):
                        raise missing_run_decision.build_error(run_id)
                    # Otherwise a fork would treat these files as abandoned.
                    remove_abandoned_locks(directory)
                write(directory)

        with self._enter_writable_directory(run_id, missing_run_decision) as directory:
            self._root.run_with_lock(directory, write_locked)

    def write_archive(self, archive: RunArchive, read_blob: Callable[[str], bytes]) -> None:
        run_id = archive.meta.run_id
        check_run_id(run_id)
        max_file_bytes = self._root.max_file_bytes
        check_archive_size(archive, max_file_bytes)

        def write_locked() -> None:
            with _clean_temp_files(directory):
                install_archive(directory, max_file_bytes, archive, read_blob)

        with self._enter_writable_directory(run_id, SaveDecision.CREATE) as directory:
            self._root.run_with_lock(directory, write_locked)

    def run_maintenance(self, run_id: str, operation: Callable[[Directory, int], None]) -> None:
        """Call `operation(directory, max_file_bytes)` with the run's write lock."""

        def run_operation() -> None:
            with _clean_temp_files(directory):
                operation(directory, self._root.max_file_bytes)

        with self._root.enter_run_directory(run_id) as directory:
            self._root.run_with_lock(directory, run_operation)

    # Directory access

    @contextmanager
    def _enter_writable_directory(
        self, run_id: str, missing_run_decision: SaveDecision | Conflict
    ) -> Iterator[Directory]:
        """Yield the run's directory. If it is missing, apply `missing_run_decision`."""
        create = missing_run_decision is SaveDecision.CREATE
        with translate_os_errors(f"{self._root.path}/{run_id}"):
            try:
                yield self._root.open_run_directory(run_id, create=create)
            except FileNotFoundError:
                if self._is_root_missing(run_id):
                    raise self._root.build_missing_error() from None
                if isinstance(missing_run_decision, Conflict) and not self._has_run_directory(
                    run_id
                ):
                    raise missing_run_decision.build_error(run_id) from None
                raise

    def _has_run_directory(self, run_id: str) -> bool:
        with suppress(RunNotFound), self._root.enter_run_directory(run_id):
            return True
        return False

    def _is_root_missing(self, run_id: str) -> bool:
        """An unmounted volume leaves either no root or an empty mount point."""
        try:
            identity = get_directory_id(self._root.open())
        except FileNotFoundError:
            return True
        registration = self._committer.registrations.get(run_id)
        return registration is not None and registration.root_identity not in (None, identity)


@contextmanager
def _clean_temp_files(directory: Directory) -> Iterator[None]:
    """Remove the temporary files of a killed writer, and those of this block if it fails."""
    finish_deletion(directory)
    directory.remove_temp_files()
    try:
        yield
    except BaseException:
        with suppress(OSError):
            directory.remove_temp_files()
        raise
