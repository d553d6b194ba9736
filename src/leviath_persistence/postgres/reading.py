"""Reading of a run's row, and of its journal from the `transactions` table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from leviath_persistence.codec.load import ANSWER_FILE, CONTEXT_FILE, META_FILE, STAGES_FILE
from leviath_persistence.commit.stored_run import StoredRun
from leviath_persistence.commit.stored_state import read_stored_state
from leviath_persistence.commit.views import MaterializedView, Views
from leviath_persistence.errors import RunNotFound, check_size
from leviath_persistence.journal.commit_records import Commit, compute_view_checksum
from leviath_persistence.journal.frames import FrameReader
from leviath_persistence.postgres.database import Database
from leviath_persistence.postgres.tables import Tables

COLUMNS_BY_VIEW = {
    META_FILE: "meta",
    CONTEXT_FILE: "context",
    STAGES_FILE: "stages",
    ANSWER_FILE: "answer",
}
_FETCH_BYTES = 512 * 1024

_SELECT_TRANSACTIONS = """
SELECT start_offset, records FROM {schema}.transactions
WHERE run_id = %(run_id)s AND start_offset < %(end)s
    AND start_offset >= (
        SELECT max(start_offset) FROM {schema}.transactions
        WHERE run_id = %(run_id)s AND start_offset <= %(start)s)
    AND %(journal_id)s = (SELECT journal_id FROM {schema}.runs WHERE run_id = %(run_id)s)
ORDER BY start_offset
"""


class JournalVersion(NamedTuple):
    """The value that each write compares and swaps."""

    journal_id: str
    """Changes when the journal is replaced, and not just appended to."""
    size: int


class RunRow(NamedTuple):
    """A run's row. It serves as the run's `ViewSource`."""

    run_id: str
    version: JournalVersion | None
    """None if the run does not exist."""
    journal_tail: bytes
    files: Mapping[str, bytes]

    def read_views(self, names: Iterable[str]) -> Views:
        return {
            name: MaterializedView(compute_view_checksum(name, data), (), data)
            for name in names
            if (data := self.files.get(name)) is not None
        }

    def get_location(self, name: str) -> str:
        return f"{self.run_id}/{name}"

    def has_deletion_marker(self) -> bool:
        return False

    def has_blueprint_file(self) -> bool:
        return False


@dataclass
class DatabaseRun(StoredRun):
    row: RunRow

    def is_commit_valid(self, commit: Commit) -> bool:
        return True  # A database has no torn writes, so the check is not worth a query.


class RunChanged(RunNotFound):
    """Another writer changed the run after its row was read. Only a `Journal` does not retry."""


class RunReader(NamedTuple):
    database: Database
    tables: Tables
    max_file_bytes: int

    def read_row(self, run_id: str, names: Iterable[str]) -> RunRow:
        names = list(names)
        # An oversized view is not transferred.
        columns = ", ".join(
            f"length({column}), CASE WHEN length({column}) <= %(max_bytes)s THEN {column} END"
            for column in map(COLUMNS_BY_VIEW.__getitem__, names)
        )
        statement = self.tables.format_statement(
            f"SELECT journal_id, journal_size, latest_commit, {columns}"
            " FROM {schema}.runs WHERE {is_supported} AND run_id = %(run_id)s"
        )
        parameters = {"run_id": run_id, "max_bytes": self.max_file_bytes}
        row = self.database.run(
            lambda cursor: cursor.execute(statement, parameters, binary=True).fetchone()
        )
        if row is None:
            return RunRow(run_id, None, b"", {})
        journal_id, journal_size, journal_tail, *values = row
        files = {}
        for name, size, data in zip(names, values[::2], values[1::2], strict=True):
            if size is not None:
                check_size(size, self.max_file_bytes, f"{run_id}/{name}")
                files[name] = data
        return RunRow(run_id, JournalVersion(journal_id, journal_size), journal_tail, files)

    def open_row(self, row: RunRow, names: Iterable[str]) -> DatabaseRun:
        names = list(names)
        frames = self.open_frames(row.run_id, row.version, row.journal_tail)
        stored_state = read_stored_state(row, frames, row.read_views(names), names)
        return DatabaseRun(row, self.max_file_bytes, frames, stored_state, row)

    def open_frames(
        self, run_id: str, version: JournalVersion | None, tail: bytes = b""
    ) -> FrameReader | None:
        if version is None or not version.size:
            return None
        file = _JournalFile(self, run_id, version, tail)
        return FrameReader(file, version.size, f"{run_id}/run.lvr", self.max_file_bytes)


class _JournalFile:
    """A seekable view of a run's rows in `transactions`, which fetches them on demand."""

    def __init__(
        self, reader: RunReader, run_id: str, version: JournalVersion, tail: bytes
    ) -> None:
        self._reader = reader
        self._run_id = run_id
        self._version = version
        self._offset = 0
        self._buffer = tail
        self._buffer_offset = version.size - len(tail)

    def seek(self, offset: int, /) -> None:
        self._offset = offset

    def read(self, size: int, /) -> bytes:
        start = self._offset
        end = min(start + size, self._version.size)
        if end <= start:
            return b""
        if start < self._buffer_offset:
            self._fetch(max(0, start - _FETCH_BYTES), end + _FETCH_BYTES // 8)
        elif end > self._buffer_offset + len(self._buffer):
            self._fetch(start, end + _FETCH_BYTES)
        self._offset = end
        return self._buffer[start - self._buffer_offset : end - self._buffer_offset]

    def _fetch(self, start: int, end: int) -> None:
        statement = self._reader.tables.format_statement(_SELECT_TRANSACTIONS)
        parameters = {
            "run_id": self._run_id,
            "journal_id": self._version.journal_id,
            "start": start,
            "end": end,
        }
        rows = self._reader.database.run(
            lambda cursor: cursor.execute(statement, parameters, binary=True).fetchall()
        )
        if not rows:
            raise RunChanged(
                f"the journal of run {self._run_id!r} was deleted or replaced; load it again"
            )
        self._buffer_offset = rows[0][0]
        self._buffer = b"".join(records for _, records in rows)
