"""Runs in a PostgreSQL database. Needs the `postgres` extra."""

from importlib.util import find_spec

if not (find_spec("psycopg") and find_spec("psycopg_pool")):
    raise ImportError(
        "leviath_persistence.postgres needs the 'postgres' extra of this package "
        "(leviath-persistence[postgres]). In its checkout, run: pip install '.[postgres]'"
    )

from leviath_persistence.postgres.store import PostgresRunStore

__all__ = ["PostgresRunStore"]
