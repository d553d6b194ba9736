"""The statements that modify a run.

A write takes no lock while Python code runs. It compares and swaps the run's `JournalVersion`, and
reports a mismatch, so that the caller can read the run and decide again.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from psycopg import Rollback
from pydantic_core import to_json

from leviath_persistence.codec.load import META
from leviath_persistence.commit.archives import RunArchive
from leviath_persistence.commit.compaction import Compaction
from leviath_persistence.commit.plan import CommitPlan
from leviath_persistence.core.process import generate_random_id
from leviath_persistence.core.run_state import needs_person, should_be_working
from leviath_persistence.core.usage import TOKEN_COUNTS
from leviath_persistence.errors import InvalidDocument
from leviath_persistence.journal.commit_records import COMMIT_FRAME_BYTES
from leviath_persistence.models.generated import RunMeta
from leviath_persistence.postgres.database import Cursor, Database
from leviath_persistence.postgres.reading import COLUMNS_BY_VIEW, JournalVersion, RunRow
from leviath_persistence.postgres.tables import Tables, encode_labels, escape_text
from leviath_persistence.store_base.ids import get_tombstone_name
from leviath_persistence.store_base.listing import get_last_activity_time
from leviath_persistence.store_base.store import MAX_TOMBSTONE_AGE_SECS

_JOURNAL_CHUNK_BYTES = 1024 * 1024
_MAX_TIMESTAMP_SECS = 10**11  # `timestamptz` has a smaller range than a Unix time.

_INSERT_RUN = """
INSERT INTO {{schema}}.runs (run_id, {columns}) SELECT %(run_id)s, {values} WHERE {{is_supported}}
ON CONFLICT DO NOTHING"""

_UPDATE_RUN = """
UPDATE {{schema}}.runs SET ({columns}) = ({values})
WHERE {{is_supported}} AND run_id = %(run_id)s
    AND journal_id = %(old_journal_id)s AND journal_size = %(old_journal_size)s"""

# One statement is one database transaction, and one round trip.
_WRITE_RUN = """
WITH run AS ({write_row} RETURNING run_id),
appended AS (
    INSERT INTO {{schema}}.transactions
    SELECT run_id, %(old_journal_size)s, %(records)s FROM run WHERE %(has_records)s),
calls AS (
    INSERT INTO {{schema}}.model_calls
    SELECT run_id, to_timestamp(at), stage, provider, model, prompt_tokens, completion_tokens,
        cached_tokens, cache_write_tokens, cost_usd
    FROM run, json_to_recordset(%(calls)s::json) AS call(
        at bigint, stage text, provider text, model text, prompt_tokens numeric,
        completion_tokens numeric, cached_tokens numeric, cache_write_tokens numeric,
        cost_usd double precision))
SELECT {{sync_commit}} FROM run"""

# The row lock orders an upload with a concurrent deletion or compaction.
_INSERT_BLOB = """
WITH run AS (SELECT journal_size FROM {schema}.runs WHERE run_id = %(run_id)s FOR SHARE)
INSERT INTO {schema}.blobs (run_id, sha256, data)
SELECT %(run_id)s, %(sha256)s, %(data)s
WHERE {is_supported} AND (%(may_precede_run)s OR EXISTS (SELECT FROM run))
ON CONFLICT (run_id, sha256) DO UPDATE
SET upload_offset = coalesce((SELECT journal_size FROM run), 0), uploaded_at = now()
RETURNING {sync_commit}"""

_IMPORT_BLOB = """
INSERT INTO {schema}.blobs (run_id, sha256, upload_offset, data)
VALUES (%(run_id)s, %(sha256)s, %(offset)s, %(data)s)
ON CONFLICT (run_id, sha256) DO UPDATE SET upload_offset = excluded.upload_offset"""

_WRITE_TOMBSTONE = """
WITH expired AS (
    DELETE FROM {schema}.tombstones WHERE deleted_ns < %(expiry_ns)s AND name <> %(name)s)
INSERT INTO {schema}.tombstones VALUES (%(name)s, %(now_ns)s)
ON CONFLICT (name) DO UPDATE SET deleted_ns = excluded.deleted_ns"""

_DELETE_RUN = (
    "DELETE FROM {schema}.runs WHERE {is_supported} AND run_id = %(run_id)s RETURNING meta"
)
_DELETE_CALLS = "DELETE FROM {schema}.model_calls WHERE run_id = %(run_id)s"
_DELETE_ALL_BLOBS = "DELETE FROM {schema}.blobs WHERE run_id = %(run_id)s"
_DELETE_BLOBS = _DELETE_ALL_BLOBS + " AND sha256 = ANY (%(hashes)s::text[])"


def _get_filter_columns(meta: RunMeta) -> dict[str, Any]:
    return {
        "status": escape_text(str(meta.status)),
        "agent_name": escape_text(meta.agent_name),
        "parent_run_id": meta.parent_run_id and escape_text(meta.parent_run_id),
        "started_at": meta.started_at,
        "activity_at": get_last_activity_time(meta),
        "needs_person": needs_person(meta),
        "is_working": should_be_working(meta),
        "labels": encode_labels(meta.metadata),
    }


def _encode_calls(calls: Iterable[Mapping[str, Any]]) -> str:
    rows = [
        {key: call[key] for key in (*TOKEN_COUNTS, "cost_usd")}
        | {key: escape_text(call[key]) for key in ("stage", "provider", "model")}
        | {"at": max(-_MAX_TIMESTAMP_SECS, min(call["at"], _MAX_TIMESTAMP_SECS))}
        for call in calls
    ]
    return to_json(rows).decode()


class RunWriter(NamedTuple):
    database: Database
    tables: Tables

    def _execute(self, cursor: Cursor, template: str, **parameters: Any) -> Cursor:
        return cursor.execute(self.tables.format_statement(template), parameters)

    def _swap_row(
        self,
        cursor: Cursor,
        old: RunRow,
        new: RunRow,
        meta: RunMeta,
        records: bytes = b"",
        calls: Iterable[Mapping[str, Any]] = (),
    ) -> bool:
        """Replace `old` with `new`, and append `records`. Return False if `old` is outdated."""
        assert new.version
        columns = _get_filter_columns(meta) | {
            "journal_id": new.version.journal_id,
            "journal_size": new.version.size,
            "latest_commit": new.journal_tail,
        }
        for name, column in COLUMNS_BY_VIEW.items():
            if new.files.get(name) != old.files.get(name) or column == "meta":
                columns[column] = new.files.get(name)
        write_row = (_UPDATE_RUN if old.version else _INSERT_RUN).format(
            columns=", ".join(columns),
            values=", ".join(
                "%(labels)s::jsonb" if column == "labels" else f"%({column})s" for column in columns
            ),
        )
        old_journal_id, old_journal_size = old.version or ("", 0)
        self._execute(
            cursor,
            _WRITE_RUN.format(write_row=write_row),
            **columns,
            run_id=new.run_id,
            old_journal_id=old_journal_id,
            old_journal_size=old_journal_size,
            records=records,
            has_records=bool(records),
            calls=_encode_calls(calls),
        )
        return cursor.rowcount == 1

    def commit(self, old: RunRow, plan: CommitPlan) -> RunRow | None:
        """Return the new row, or None if `old` is outdated."""
        transaction = plan.transaction
        journal_id, size = old.version or (generate_random_id(), 0)
        version = JournalVersion(journal_id, size + len(plan.records))
        tail = plan.records[-COMMIT_FRAME_BYTES:] or old.journal_tail
        new = RunRow(old.run_id, version, tail, transaction.files)
        calls = [keys for kind, keys in transaction.events.records if kind == "InferenceUsage"]
        meta = transaction.snapshot.meta
        is_written = self.database.run(
            lambda cursor: self._swap_row(cursor, old, new, meta, plan.records, calls)
        )
        return new if is_written else None

    def _replace_run(
        self,
        cursor: Cursor,
        old: RunRow,
        meta: RunMeta,
        files: Mapping[str, bytes],
        journal: bytes,
        commit_ends: Sequence[int],
        calls: Iterable[Mapping[str, Any]] = (),
    ) -> bool:
        version = JournalVersion(generate_random_id(), len(journal))
        new = RunRow(old.run_id, version, journal[-COMMIT_FRAME_BYTES:], files)
        if not self._swap_row(cursor, old, new, meta, calls=calls):
            return False
        delete = "DELETE FROM {schema}.transactions WHERE run_id = %(run_id)s"
        self._execute(cursor, delete, run_id=old.run_id)
        ends = commit_ends or range(0, len(journal), _JOURNAL_CHUNK_BYTES)
        ranges = pairwise(sorted({0, *ends, len(journal)}))
        cursor.executemany(
            self.tables.format_statement("INSERT INTO {schema}.transactions VALUES (%s, %s, %s)"),
            ((old.run_id, start, journal[start:end]) for start, end in ranges),
        )
        return True

    def compact(
        self,
        old: RunRow,
        compaction: Compaction,
        upload_offsets: Mapping[str, int],
        version_keys: Iterable[str],
    ) -> bool:
        """Return False if `old` is outdated."""
        state, journal, removed_blobs = compaction

        def write(cursor: Cursor) -> bool:
            with cursor.connection.transaction():
                meta = state.snapshot.meta
                if not self._replace_run(cursor, old, meta, state.files, journal, [len(journal)]):
                    return False
                # A blob with a changed offset was uploaded again after `upload_offsets` was read.
                for statement in (
                    "DELETE FROM {schema}.blobs WHERE run_id = %(run_id)s"
                    " AND sha256 || upload_offset = ANY (%(removed)s::text[])",
                    "UPDATE {schema}.blobs SET upload_offset = 0 WHERE run_id = %(run_id)s",
                    "UPDATE {schema}.runs SET compacted_keys = compacted_keys || %(keys)s::text[]"
                    " WHERE run_id = %(run_id)s",
                ):
                    removed = [f"{sha256}{upload_offsets[sha256]}" for sha256 in removed_blobs]
                    keys = sorted(version_keys)
                    self._execute(cursor, statement, run_id=old.run_id, removed=removed, keys=keys)
                return True

        return self.database.run(write)

    def import_archive(
        self,
        old: RunRow,
        archive: RunArchive,
        erased_blobs: Iterable[str],
        read_blob: Callable[[str], bytes],
    ) -> bool:
        """Return False if `old` is outdated."""
        run_id = old.run_id
        calls = [vars(call) for call in archive.model_calls]

        def write(cursor: Cursor) -> bool:
            with cursor.connection.transaction():
                self._execute(cursor, _DELETE_CALLS, run_id=run_id)
                if not self._replace_run(
                    cursor,
                    old,
                    archive.meta,
                    archive.files,
                    archive.journal,
                    archive.commit_ends,
                    calls,
                ):
                    raise Rollback
                self._execute(cursor, _DELETE_BLOBS, run_id=run_id, hashes=list(erased_blobs))
                for sha256, offset in archive.upload_offsets.items():
                    blob = {"sha256": sha256, "offset": offset, "data": read_blob(sha256)}
                    self._execute(cursor, _IMPORT_BLOB, run_id=run_id, **blob)
                return True
            return False

        return self.database.run(write)

    def write_blob(self, run_id: str, sha256: str, data: bytes, may_precede_run: bool) -> bool:
        """Return False if the run must exist, and does not."""
        blob = {"sha256": sha256, "data": data, "may_precede_run": may_precede_run}
        return self.database.run(
            lambda cursor: self._execute(cursor, _INSERT_BLOB, run_id=run_id, **blob).rowcount == 1
        )

    def delete(self, run_id: str) -> bool:
        """Return False if there was neither a run nor a blob."""
        was_found = False  # This survives a retry after a lost acknowledgement.

        def write(cursor: Cursor) -> None:
            nonlocal was_found
            with cursor.connection.transaction():
                for (meta_json,) in self._execute(cursor, _DELETE_RUN, run_id=run_id).fetchall():
                    was_found = True
                    with suppress(InvalidDocument):
                        name = get_tombstone_name(META.load(meta_json))
                        now_ns = time.time_ns()
                        expiry_ns = now_ns - MAX_TOMBSTONE_AGE_SECS * 10**9
                        values = {"name": name, "now_ns": now_ns, "expiry_ns": expiry_ns}
                        self._execute(cursor, _WRITE_TOMBSTONE, **values)
                was_found |= self._execute(cursor, _DELETE_ALL_BLOBS, run_id=run_id).rowcount > 0
                self._execute(cursor, "SELECT {sync_commit}")

        self.database.run(write)
        return was_found
