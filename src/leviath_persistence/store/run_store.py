"""The public interface of the directory store."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from leviath_persistence.commit.archives import RunArchive, build_archive
from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.commit.views import ALL_PARTS
from leviath_persistence.core.mapping.agent import snapshot_agent
from leviath_persistence.core.snapshot import Snapshot
from leviath_persistence.core.text import encode_utf8
from leviath_persistence.errors import (
    InvalidArgument,
    RunIdInUse,
    RunNotFound,
    translate_os_errors,
)
from leviath_persistence.journal.reader import Journal
from leviath_persistence.store.blobs import read_upload_offsets, store_blob
from leviath_persistence.store.deletion.compaction import compact_journal
from leviath_persistence.store.deletion.deleting import delete_run
from leviath_persistence.store.disk.directory import (
    PRIVATE,
    SHARED_WITH_GROUP,
    Directory,
    read_file,
)
from leviath_persistence.store.disk.lock_files import ForkSafeLockFiles
from leviath_persistence.store.disk.names import BLOBS, STAGE_LOGS, Pane, get_log_location
from leviath_persistence.store.disk.run_lock import RunLock
from leviath_persistence.store.disk.runs_directory import RunsDirectory
from leviath_persistence.store.fork import (
    copy_files,
    create_forked_agent,
    load_latest_snapshot,
    load_snapshot_at_point,
    reserve_fork_directory,
)
from leviath_persistence.store.logs import read_log, split_lines
from leviath_persistence.store.reading.loading import (
    open_existing_run,
    open_journal,
    open_readable_directory,
)
from leviath_persistence.store.reading.open_run import OpenRun, open_run
from leviath_persistence.store.reading.scan import Scan, Scanner
from leviath_persistence.store.saving.saver import Saver
from leviath_persistence.store_base.ids import check_run_id, is_blob_name, new_run_id
from leviath_persistence.store_base.listing import (
    PageRequest,
    RunFilter,
    RunListing,
    build_filters,
    get_page,
)
from leviath_persistence.store_base.store import DEFAULT_MAX_FILE_BYTES, Store


class RunStore(Store):
    """Stores each run in a subdirectory of `root`. Its methods are blocking and thread-safe.

    With `always_sync=False`, saves of a working run are not synced, and a power failure can lose
    them. `share_with_group=True` makes new files accessible to the group, including webhook
    secrets.

    Any method can raise `InvalidRunId`, `StorageError`, or `FileTooLarge` for a file over
    `max_file_bytes`. A method that needs an existing run raises `RunNotFound`, or `InvalidDocument`
    if the run is corrupt. A write raises `TimedOut` if the run is locked for 5 seconds.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        always_sync: bool = True,
        max_file_bytes: int = DEFAULT_MAX_FILE_BYTES,
        share_with_group: bool = False,
    ) -> None:
        self.root = Path(os.path.expanduser(root)).absolute()
        self.always_sync = always_sync
        permission_mode = SHARED_WITH_GROUP if share_with_group else PRIVATE
        self.directory = RunsDirectory(str(self.root), max_file_bytes, permission_mode)
        """Not public."""
        super().__init__(self.directory.real_path, max_file_bytes)
        self.saver = Saver(self.directory, self.committer)
        """Not public."""
        self._scanner = Scanner()

    def __repr__(self) -> str:
        return f"RunStore({self.directory.path!r})"

    # Writing

    def forget_history(self, run_id: str) -> None:
        """Compact the run's journal to its current state and its model calls.

        This also removes the blobs that only the discarded history references. Raises
        `RunOwnedByLeviath` if Leviath has written to the journal.
        """
        self.saver.run_maintenance(run_id, compact_journal)

    def append_lines(
        self, run_id: str, stage_index: int, lines: Iterable[str], pane: Pane = "output"
    ) -> None:
        """Atomically append `lines` to a stage's Output or Logs pane in the dashboard.

        Raises `InvalidArgument` for an invalid `stage_index` or `pane`.
        """
        stage, name = get_log_location(stage_index, pane)
        lines = [lines] if isinstance(lines, str) else lines
        data = b"".join([encode_utf8(line, name) + b"\n" for line in lines])

        def append(directory: Directory) -> None:
            logs = directory.open_subdirectory(STAGE_LOGS, create=True).open_subdirectory(
                stage, create=True
            )
            logs.append(name, data, self.max_file_bytes)

        self.saver.write_auxiliary_files(run_id, append)

    def fork(self, run_id: str, new_id: str | None = None, *, at: int | None = None) -> str:
        """Create a new run from a copy of `run_id`, and return the new id.

        The fork has the window, the answer, their blobs and the stage logs. It has no usage,
        related runs, blueprint, webhook or unattended mode, and is paused if the original was
        working. `at` is the index of a journal point to fork from, in which case the logs are not
        copied. Raises `RunIdInUse` if `new_id` exists, and `InvalidArgument` if `at` is out of
        range.
        """
        source_snapshot = self.load(run_id)
        started_at = source_snapshot.meta.started_at
        if at is None:
            source_snapshot = load_latest_snapshot(
                source_snapshot, lambda: self.load_journal(run_id)
            )
        else:
            source_snapshot = load_snapshot_at_point(source_snapshot, self.load_journal(run_id), at)
        now = int(time.time())
        if new_id is None:
            new_id = new_run_id(source_snapshot.meta.agent_name, now)
        check_run_id(new_id)
        snapshot = snapshot_agent(create_forked_agent(source_snapshot, new_id, now), now)
        with (
            translate_os_errors(self.root / new_id),
            reserve_fork_directory(self.directory, new_id) as target,
        ):
            with self.directory.enter_run_directory(run_id) as source:
                copy_files(
                    source, target, snapshot, self.max_file_bytes, is_historical=at is not None
                )
            # A deletion first makes the run unloadable, so a successful load proves a complete
            # copy.
            if self.load_meta(run_id).started_at != started_at:
                raise self.directory.build_not_found_error(run_id)
            self.save(snapshot)
        return new_id

    def delete(self, run_id: str) -> None:
        """Delete one run, without its parent or children. A later save raises `RunDeleted`.

        Raises `RunOwnedByLeviath` if Leviath owns the run and it has not stopped.
        """
        delete_run(self.directory, run_id)

    # Reading

    def load_journal(self, run_id: str) -> Journal | None:
        """Return the run's history, or None if it has no journal."""
        with self.directory.enter_run_directory(run_id) as directory:
            return open_journal(directory, self.max_file_bytes)

    def read_lines(self, run_id: str, stage_index: int, pane: Pane = "output") -> list[str]:
        """Return the lines of a stage's Output or Logs pane, or an empty list."""
        with open_readable_directory(self.directory, run_id) as directory:
            return split_lines(read_log(directory, stage_index, pane, self.max_file_bytes))

    def scan(self) -> Scan:
        """Return all runs by directory name, newest first. Only changed files are read again."""
        with translate_os_errors(self.root):
            try:
                return self._scanner.scan(Directory(self.directory.path), self.max_file_bytes)
            except FileNotFoundError:
                self._scanner = Scanner()
                return Scan({}, [])

    # The storage-specific steps of `Store`

    def create_hold_lock(self, run_id: str) -> RunLock:
        """Not public."""
        return RunLock(self.directory, run_id, ForkSafeLockFiles())

    def read_archive(self, run_id: str) -> RunArchive:
        """Not public."""
        with open_existing_run(self.directory, run_id, *ALL_PARTS, wait_until_written=True) as run:
            if run.meta.run_id != run_id:
                raise RunIdInUse(f"the directory {run_id!r} is a copy of run {run.meta.run_id!r}")
            offsets = read_upload_offsets(run.directory, self.max_file_bytes)
            return build_archive(
                run, {name: offsets[name] for name in filter(is_blob_name, offsets)}
            )

    def write_archive(self, archive: RunArchive, read_blob: Callable[[str], bytes]) -> None:
        """Not public."""
        self.saver.write_archive(archive, read_blob)

    def _save(self, snapshot: Snapshot) -> None:
        self.saver.save(snapshot, self.always_sync)

    def _open_run(
        self, run_id: str, *parts: str, wait_until_written: bool = False
    ) -> AbstractContextManager[OpenRun]:
        return open_existing_run(
            self.directory, run_id, *parts, wait_until_written=wait_until_written
        )

    def _record_load(self, run: OpenRun, snapshot: Snapshot) -> None:
        self.saver.record_root(os.path.basename(run.directory.path), self.directory.open())

    def _read_state_to_take_over(self, run_id: str) -> StoredRunState | None:
        stored_state = None
        with suppress(RunNotFound), self.directory.enter_run_directory(run_id) as directory:
            with open_run(directory, self.max_file_bytes, ALL_PARTS) as run:
                stored_state = run.stored_state
        self.directory.has_existed = False  # The next save may recreate a missing root.
        return stored_state

    def _write_blob(self, run_id: str, sha256: str, data: bytes) -> None:
        max_file_bytes = self.max_file_bytes
        self.saver.write_auxiliary_files(
            run_id, lambda directory: store_blob(directory, sha256, data, max_file_bytes)
        )

    def _read_blob(self, run_id: str, sha256: str) -> bytes | None:
        with (
            open_readable_directory(self.directory, run_id) as directory,
            suppress(FileNotFoundError),
        ):
            return read_file(directory.open_subdirectory(BLOBS) / sha256, self.max_file_bytes)[0]
        return None

    def _list_runs(self, run_filter: RunFilter, page: PageRequest) -> RunListing:
        predicates = build_filters(run_filter)
        runs, problems = self.scan()
        metas = list(runs.values())
        for predicate in predicates:
            metas = list(filter(predicate, metas))
        page_runs, cursor = get_page(metas, page)
        return RunListing(page_runs, problems, cursor)


def require_directory_store(store: object, function_name: str) -> None:
    if not isinstance(store, RunStore):
        raise InvalidArgument(
            f"{function_name} needs a runs directory: expected a RunStore, "
            f"got {type(store).__name__}"
        )
