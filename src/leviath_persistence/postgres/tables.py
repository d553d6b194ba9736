"""The table definitions, and the schema-qualified text of statements."""

import re
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import psycopg
from psycopg import sql
from pydantic_core import to_json

from leviath_persistence.errors import InvalidArgument

FORMAT_VERSION = 1
NEWER_FORMAT_SQLSTATE = "LP001"
_MAX_IDENTIFIER_BYTES = 63

_CREATE_TABLES = """
CREATE TABLE {schema}.format (version integer NOT NULL);
INSERT INTO {schema}.format VALUES ({version});

CREATE TABLE {schema}.runs (
    run_id text COLLATE "C" PRIMARY KEY,
    status text NOT NULL,
    agent_name text NOT NULL,
    parent_run_id text,
    started_at bigint NOT NULL,
    activity_at bigint NOT NULL,
    needs_person boolean,
    is_working boolean NOT NULL,
    labels jsonb NOT NULL,
    journal_id text NOT NULL,
    journal_size bigint NOT NULL,
    latest_commit bytea NOT NULL,
    compacted_keys text[] NOT NULL DEFAULT '{{}}',
    meta bytea NOT NULL,
    context bytea,
    stages bytea,
    answer bytea
);
CREATE INDEX ON {schema}.runs (started_at, run_id);
CREATE INDEX ON {schema}.runs (activity_at, run_id);
CREATE INDEX ON {schema}.runs (status, started_at, run_id);
CREATE INDEX ON {schema}.runs (left(agent_name, 200), started_at, run_id);
CREATE INDEX ON {schema}.runs USING hash (parent_run_id) WHERE parent_run_id IS NOT NULL;
CREATE INDEX ON {schema}.runs (started_at, run_id) WHERE needs_person;
CREATE INDEX ON {schema}.runs (activity_at, run_id) WHERE is_working;
CREATE INDEX ON {schema}.runs USING gin (labels jsonb_path_ops) WITH (fastupdate = off);

CREATE TABLE {schema}.transactions (
    run_id text COLLATE "C" REFERENCES {schema}.runs ON DELETE CASCADE,
    start_offset bigint,
    records bytea NOT NULL,
    PRIMARY KEY (run_id, start_offset)
);

CREATE TABLE {schema}.model_calls (
    run_id text COLLATE "C" NOT NULL REFERENCES {schema}.runs ON DELETE CASCADE,
    called_at timestamptz NOT NULL,
    stage text NOT NULL,
    provider text NOT NULL,
    model text NOT NULL,
    prompt_tokens numeric(20) NOT NULL,
    completion_tokens numeric(20) NOT NULL,
    cached_tokens numeric(20) NOT NULL,
    cache_write_tokens numeric(20) NOT NULL,
    cost_usd double precision
);
CREATE INDEX ON {schema}.model_calls (run_id);
CREATE INDEX ON {schema}.model_calls (called_at);

CREATE TABLE {schema}.blobs (
    run_id text COLLATE "C",
    sha256 text,
    upload_offset bigint NOT NULL DEFAULT 0,
    uploaded_at timestamptz NOT NULL DEFAULT now(),
    data bytea NOT NULL,
    PRIMARY KEY (run_id, sha256)
);

CREATE TABLE {schema}.tombstones (name text PRIMARY KEY, deleted_ns bigint NOT NULL);
CREATE INDEX ON {schema}.tombstones (deleted_ns);

CREATE FUNCTION {schema}.require_format(supported integer) RETURNS boolean
LANGUAGE plpgsql STABLE AS {require_format_body};
"""

_REQUIRE_FORMAT_BODY = """
DECLARE stored integer := (SELECT version FROM {schema}.format);
BEGIN
    IF stored > supported THEN
        RAISE 'the tables have format version %; expected at most %, so upgrade this package',
            stored, supported USING ERRCODE = {sqlstate};
    END IF;
    RETURN true;
END
"""

# The default algorithm, pglz, would take most of the time of a save.
_USE_LZ4 = """
ALTER TABLE {schema}.runs ALTER context SET COMPRESSION lz4, ALTER meta SET COMPRESSION lz4,
    ALTER stages SET COMPRESSION lz4, ALTER answer SET COMPRESSION lz4;
ALTER TABLE {schema}.transactions ALTER records SET COMPRESSION lz4;
ALTER TABLE {schema}.blobs ALTER data SET COMPRESSION lz4;
"""

_DURABLE_COMMIT = """CASE current_setting('synchronous_commit')
    WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""


def escape_text(text: str) -> str:
    """Escape, injectively, the characters that a `text` or `jsonb` column cannot store."""
    return re.sub("[\0\ufffd\ud800-\udfff]", lambda match: f"\ufffd{ord(match[0]):04x}", text)


def encode_labels(labels: Mapping[str, object]) -> str:
    escaped = {
        escape_text(key): escape_text(value) if isinstance(value, str) else value
        for key, value in labels.items()
    }
    return to_json(escaped).decode()


def compute_lock_key(*names: str) -> int:
    """Return the 64-bit key of an advisory lock."""
    digest = blake2b(repr(("leviath-persistence", *names)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


class Tables:
    def __init__(self, schema: str) -> None:
        is_text = isinstance(schema, str) and schema == escape_text(schema)
        if not is_text or not 0 < len(schema.encode()) <= _MAX_IDENTIFIER_BYTES:
            raise InvalidArgument(f"schema: expected a name of 1 to 63 bytes, got {schema!r}")
        self.schema = schema
        self._identifier = sql.Identifier(schema).as_string().replace("%", "%%")

    def format_statement(self, template: str) -> bytes:
        """Fill in `{schema}`, the condition `{is_supported}` and the expression `{sync_commit}`.

        The result must be executed with parameters, even if there are none.
        """
        is_supported = f"{self._identifier}.require_format({FORMAT_VERSION})"
        return template.format(
            schema=self._identifier, is_supported=is_supported, sync_commit=_DURABLE_COMMIT
        ).encode()

    def create(self, cursor: psycopg.Cursor[Any]) -> None:
        schema = sql.Identifier(self.schema)
        with cursor.connection.transaction():
            cursor.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            cursor.execute("SELECT pg_advisory_xact_lock(%s)", [compute_lock_key(self.schema)])
            # Unlike `to_regclass`, this query does not use the session's catalog cache.
            tables = cursor.execute(
                "SELECT relname FROM pg_namespace LEFT JOIN pg_class"
                " ON relnamespace = pg_namespace.oid AND relname = 'format' WHERE nspname = %s",
                [self.schema],
            ).fetchall()
            if not tables:
                cursor.execute(sql.SQL("CREATE SCHEMA {}").format(schema))
            if tables != [("format",)]:
                self._create_in_schema(cursor, schema)
            cursor.execute(self.format_statement("SELECT {is_supported}, {sync_commit}"), ())

    def _create_in_schema(self, cursor: psycopg.Cursor[Any], schema: sql.Identifier) -> None:
        body = sql.SQL(_REQUIRE_FORMAT_BODY).format(schema=schema, sqlstate=NEWER_FORMAT_SQLSTATE)
        values = {"version": FORMAT_VERSION, "require_format_body": body.as_string(cursor)}
        cursor.execute(sql.SQL(_CREATE_TABLES).format(schema=schema, **values), prepare=False)
        cursor.execute(
            "SELECT FROM pg_settings WHERE name = 'default_toast_compression'"
            " AND 'lz4' = ANY (enumvals)"
        )
        if cursor.rowcount:
            cursor.execute(sql.SQL(_USE_LZ4).format(schema=schema), prepare=False)
