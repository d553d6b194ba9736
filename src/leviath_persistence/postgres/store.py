"""The public interface of the PostgreSQL store."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar
from weakref import WeakKeyDictionary

from psycopg_pool import ConnectionPool

from leviath_persistence.codec.load import META_FILE, VIEWS
from leviath_persistence.commit.archives import (
    RunArchive,
    build_archive,
    check_archive_size,
    collect_version_keys,
    find_erased_blobs,
    require_ancestor,
)
from leviath_persistence.commit.compaction import plan_compaction
from leviath_persistence.commit.conflict_rules import DELETED, SaveDecision
from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.commit.views import ALL_PARTS
from leviath_persistence.core.change_tracking.lineage import VersionToken
from leviath_persistence.core.snapshot import Snapshot, get_lineage
from leviath_persistence.errors import (
    InvalidArgument,
    RunConflict,
    RunNotFound,
    TimedOut,
    check_size,
)
from leviath_persistence.journal.frames import FrameReader
from leviath_persistence.journal.reader import Journal
from leviath_persistence.postgres.database import Database
from leviath_persistence.postgres.listing import list_runs
from leviath_persistence.postgres.locks import AdvisoryLock
from leviath_persistence.postgres.reading import DatabaseRun, RunChanged, RunReader, RunRow
from leviath_persistence.postgres.tables import Tables
from leviath_persistence.postgres.writing import RunWriter
from leviath_persistence.store.run_store import RunStore, require_directory_store
from leviath_persistence.store_base.ids import check_run_id, get_tombstone_name, hash_name
from leviath_persistence.store_base.listing import PageRequest, RunFilter, RunListing
from leviath_persistence.store_base.store import DEFAULT_MAX_FILE_BYTES, Store

T = TypeVar("T")


class PostgresRunStore(Store):
    """Stores runs in a PostgreSQL schema. Its methods are blocking and thread-safe.

    `database` is a connection string, or a `psycopg_pool.ConnectionPool` that you own and close.
    The first call connects. `timeout_secs` limits each database operation, including reconnection.

    Methods have the results and errors of `RunStore`'s. A database error raises `StorageError` or
    `TimedOut`, and tables of a newer format raise `UnsupportedFormat`.
    """

    def __init__(
        self,
        database: str | ConnectionPool[Any],
        *,
        schema: str = "leviath",
        max_file_bytes: int = DEFAULT_MAX_FILE_BYTES,
        timeout_secs: float = 30,
    ) -> None:
        self._database = Database(database, timeout_secs)
        self._tables = Tables(schema)
        super().__init__(f"postgres:{hash_name(self._database.address, schema)}", max_file_bytes)
        self._reader = RunReader(self._database, self._tables, max_file_bytes)
        self._writer = RunWriter(self._database, self._tables)
        self._rows_by_token = WeakKeyDictionary[VersionToken, RunRow]()

    def __repr__(self) -> str:
        return f"PostgresRunStore(schema={self._tables.schema!r})"

    def create_tables(self) -> None:
        """Create the schema and its tables, unless they exist. Concurrent calls are safe."""
        self._database.run(self._tables.create)

    def close(self) -> None:
        """Close the store's own connections, which releases its holds."""
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def load_journal(self, run_id: str) -> Journal | None:
        """Return the run's history, or None if it has no journal."""
        run = self._read_run_with_retry(run_id)
        version = run.row.version
        if version is None and not self._read_upload_offsets(run_id):
            raise self._build_not_found_error(run_id)
        if run.frames is None:
            return None

        def open_frames() -> AbstractContextManager[FrameReader]:
            frames = self._reader.open_frames(run_id, version)
            assert frames
            return nullcontext(frames)

        return Journal(open_frames, run.stored_state.is_owned_by_leviath)

    def delete(self, run_id: str) -> None:
        """Delete one run from every table. Its writer's next save raises `RunDeleted`."""
        check_run_id(run_id)
        if not self._writer.delete(run_id):
            raise self._build_not_found_error(run_id)

    def forget_history(self, run_id: str) -> None:
        """Compact the run's journal to its current state and its model calls.

        This also removes the blobs that only the discarded history references.
        """

        def compact() -> None:
            with self._open_run(run_id, *ALL_PARTS) as run:
                offsets = self._read_upload_offsets(run_id)
                compaction = plan_compaction(run, run_id, offsets)
                keys = collect_version_keys(run)
                if compaction and not self._writer.compact(run.row, compaction, offsets, keys):
                    raise RunChanged

        self._retry(compact)

    def import_run(self, run_id: str, directory_store: RunStore) -> None:
        """Copy a run from `directory_store`, with its history and blobs but not its stage logs.

        Importing again updates the copy. Raises a `RunConflict` if the database has changes to the
        run that the directory lacks.
        """
        require_directory_store(directory_store, "import_run")
        archive = directory_store.read_archive(run_id)
        check_archive_size(archive, self.max_file_bytes)

        def read_blob(sha256: str) -> bytes:
            data = directory_store.read_blob(run_id, sha256)
            check_size(len(data), self.max_file_bytes, f"the blob {sha256}")
            return data

        def replace_run() -> None:
            run = self._read_run(run_id, *ALL_PARTS)
            require_ancestor(run.stored_state, archive)
            erased_blobs = find_erased_blobs(run, self._read_upload_offsets(run_id), archive)
            if not self._writer.import_archive(run.row, archive, erased_blobs, read_blob):
                raise RunChanged

        self._retry(replace_run)

    def export_run(self, run_id: str, directory_store: RunStore) -> None:
        """Copy a run to `directory_store`, with its history and blobs.

        Exporting again updates the copy. Raises a `RunConflict` if the copy has changes that the
        database lacks.
        """
        require_directory_store(directory_store, "export_run")

        def read_archive() -> RunArchive:
            with self._open_run(run_id, *ALL_PARTS) as run:
                rows = self._select_rows("SELECT unnest(compacted_keys) FROM {schema}.runs", run_id)
                compacted_keys = [key for (key,) in rows]
                return build_archive(run, self._read_upload_offsets(run_id), compacted_keys)

        archive = self._retry(read_archive)
        directory_store.write_archive(archive, lambda sha256: self.read_blob(run_id, sha256))

    if not TYPE_CHECKING:  # Type checkers must reject these calls.

        def __getattr__(self, name: str) -> Any:
            if name not in ("fork", "append_lines", "read_lines", "scan"):
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
            return lambda *_arguments, **_keywords: require_directory_store(self, name)

    # The storage-specific steps of `Store`

    def create_hold_lock(self, run_id: str) -> AdvisoryLock:
        """Not public."""
        return AdvisoryLock(self._database, self._tables.schema, run_id)

    def _save(self, snapshot: Snapshot) -> None:
        new = self.committer.encode_snapshot(snapshot)
        run_id = snapshot.meta.run_id
        lineage = get_lineage(snapshot)
        version_token = self.committer.get_version_token(lineage)

        def try_commit(run: DatabaseRun) -> bool:
            was_stored_here = version_token is not None or (
                not run.stored_state.has_run and self._was_deleted_since(snapshot)
            )
            plan = self.committer.plan_save(run, (), new, was_stored_here)
            if plan is None:
                return False
            row = self._writer.commit(run.row, plan)
            if row is None:
                raise RunChanged
            if commit := self.committer.record_commit(plan.transaction):
                self._rows_by_token[commit[0]] = row
            return True

        # Optimistically skip the read. Any result except a commit needs the current row.
        cached_row = self._rows_by_token.get(version_token) if version_token else None
        if cached_row and not self.committer.is_taken_over(run_id):
            with suppress(RunChanged, RunConflict, InvalidArgument):
                if try_commit(self._reader.open_row(cached_row, VIEWS)):
                    return
        self._retry(lambda: try_commit(self._read_run(run_id, *ALL_PARTS)))

    @contextmanager
    def _open_run(
        self, run_id: str, *parts: str, wait_until_written: bool = False
    ) -> Iterator[DatabaseRun]:
        run = self._read_run_with_retry(run_id, *parts)
        if not run.stored_state.has_run:
            raise self._build_not_found_error(run_id)
        yield run

    def _record_load(self, run: DatabaseRun, snapshot: Snapshot) -> None:
        if version_token := self.committer.get_version_token(get_lineage(snapshot)):
            self._rows_by_token[version_token] = run.row

    def _read_state_to_take_over(self, run_id: str) -> StoredRunState:
        return self._read_run_with_retry(run_id, *ALL_PARTS).stored_state

    def _write_blob(self, run_id: str, sha256: str, data: bytes) -> None:
        check_run_id(run_id)
        was_stored_here = run_id in self.committer.registrations
        decision = self.committer.decide_missing_run(run_id, was_stored_here)
        if not self._writer.write_blob(run_id, sha256, data, decision is SaveDecision.CREATE):
            raise DELETED.build_error(run_id)

    def _read_blob(self, run_id: str, sha256: str) -> bytes | None:
        check_run_id(run_id)
        rows = self._select_rows(
            "SELECT length(data), CASE WHEN length(data) <= %(max_bytes)s THEN data END"
            " FROM {schema}.blobs",
            run_id,
            "AND sha256 = %(sha256)s",
            sha256=sha256,
            max_bytes=self.max_file_bytes,
        )
        for size, data in rows:
            check_size(size, self.max_file_bytes, f"the blob {sha256}")
            return bytes(data)
        if self._select_rows("SELECT 1 FROM {schema}.runs", run_id) or self._read_upload_offsets(
            run_id
        ):
            return None
        raise self._build_not_found_error(run_id)

    def _list_runs(self, run_filter: RunFilter, page: PageRequest) -> RunListing:
        return list_runs(self._reader, run_filter, page)

    # Helpers

    def _retry(self, operation: Callable[[], T]) -> T:
        """Repeat `operation` while concurrent writes invalidate what it has read."""
        deadline = time.monotonic() + self._database.timeout_secs
        while time.monotonic() < deadline:
            with suppress(RunChanged):
                return operation()
        raise TimedOut(
            f"timed out after {self._database.timeout_secs:g} seconds: other writers keep "
            "changing the run"
        )

    def _read_run(self, run_id: str, *parts: str) -> DatabaseRun:
        names = META_FILE, *parts
        return self._reader.open_row(self._reader.read_row(run_id, names), names)

    def _read_run_with_retry(self, run_id: str, *parts: str) -> DatabaseRun:
        check_run_id(run_id)
        return self._retry(lambda: self._read_run(run_id, *parts))

    def _select_rows(
        self, query: str, run_id: str, condition: str = "", **values: Any
    ) -> list[Any]:
        statement = self._tables.format_statement(
            query + " WHERE {is_supported} AND run_id = %(run_id)s " + condition
        )
        values["run_id"] = run_id
        return self._database.run(
            lambda cursor: cursor.execute(statement, values, binary=True).fetchall()
        )

    def _read_upload_offsets(self, run_id: str) -> dict[str, int]:
        return dict(self._select_rows("SELECT sha256, upload_offset FROM {schema}.blobs", run_id))

    def _was_deleted_since(self, snapshot: Snapshot) -> bool:
        statement = self._tables.format_statement(
            "SELECT FROM {schema}.tombstones WHERE name = %s AND deleted_ns > %s"
        )
        parameters = get_tombstone_name(snapshot.meta), get_lineage(snapshot).created_ns
        return self._database.run(lambda cursor: cursor.execute(statement, parameters).rowcount > 0)

    def _build_not_found_error(self, run_id: str) -> RunNotFound:
        return RunNotFound(f"run {run_id!r} does not exist in schema {self._tables.schema!r}")
