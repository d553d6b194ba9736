"""The lock behind `hold`: session-level advisory locks on a store's dedicated connection.

Advisory locks are reentrant within a session, so `hold`'s own queue excludes the holders of one
store. As in a directory, a waiter first acquires the waiter lock, so that it cannot be starved.
"""

import os
from contextlib import suppress

from leviath_persistence.errors import PersistenceError
from leviath_persistence.postgres.database import Cursor, Database
from leviath_persistence.postgres.tables import compute_lock_key

_TRY_ACQUIRE = """
SELECT CASE
    WHEN NOT (%(is_waiter)s OR pg_try_advisory_lock(%(waiter_key)s)) THEN NULL
    WHEN NOT pg_try_advisory_lock(%(hold_key)s) THEN %(waiter_key)s
    WHEN pg_advisory_unlock(%(waiter_key)s) IS NOT NULL THEN %(hold_key)s
END
"""


class AdvisoryLock:
    def __init__(self, database: Database, schema: str, run_id: str) -> None:
        self._database = database
        self._hold_key = compute_lock_key(schema, run_id, "hold")
        self._waiter_key = compute_lock_key(schema, run_id, "waiter")
        self._locked_keys: list[int] = []
        self._process_id = os.getpid()

    def try_acquire(self, create: bool) -> bool:
        parameters = {
            "is_waiter": bool(self._locked_keys),
            "hold_key": self._hold_key,
            "waiter_key": self._waiter_key,
        }

        def acquire(cursor: Cursor) -> list[int]:
            # After a KeyboardInterrupt, the session may hold either lock.
            self._locked_keys = [self._hold_key, self._waiter_key]
            return [key for (key,) in cursor.execute(_TRY_ACQUIRE, parameters) if key is not None]

        self._locked_keys = self._database.run(acquire, for_locks=True)
        return self._hold_key in self._locked_keys

    def release(self) -> None:
        def unlock(cursor: Cursor) -> None:
            while self._locked_keys:
                try:
                    cursor.execute("SELECT pg_advisory_unlock(%s)", self._locked_keys[-1:])
                finally:
                    if cursor.connection.closed:
                        self._locked_keys.clear()  # The locks ended with the session.
                del self._locked_keys[-1:]

        if self._locked_keys and os.getpid() == self._process_id:
            with suppress(PersistenceError):  # Without a connection, there is no lock.
                self._database.run(unlock, for_locks=True)
            self._locked_keys = []
