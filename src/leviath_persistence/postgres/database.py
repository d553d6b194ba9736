"""Connections: pooling, timeouts, reconnection, forks and the translation of errors."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar
from weakref import WeakSet, finalize

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import tuple_row
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from leviath_persistence.errors import (
    InvalidArgument,
    PersistenceError,
    StorageError,
    TimedOut,
    UnsupportedFormat,
)
from leviath_persistence.postgres.tables import NEWER_FORMAT_SQLSTATE
from leviath_persistence.postgres.watchdog import Watchdog
from leviath_persistence.store_base.fork_safety import register_for_fork

T = TypeVar("T")
Cursor = psycopg.Cursor[Any]

_MAX_POOL_SIZE = 10
_RECONNECT_SECS = 0.5
_MISSING_TABLE_ERRORS = errors.InvalidSchemaName, errors.UndefinedTable, errors.UndefinedFunction
_RETRYABLE_ERRORS = errors.SerializationFailure, errors.DeadlockDetected
# The rest of libpq's message quotes the connection string, which may hold a misparsed password.
_SAFE_CONNECT_ERROR = re.compile(r"FATAL: .*|Connection refused|No such file or directory")
# The server then releases the locks of an unreachable client in about 25 s, instead of 2 hours.
_SET_KEEPALIVES = (
    "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3"
)


def _get_connection_parameters(database: str | ConnectionPool[Any]) -> dict[str, Any]:
    if not isinstance(database, (str, ConnectionPool)):
        raise InvalidArgument(
            "database: expected a connection string or a psycopg_pool.ConnectionPool, "
            f"got {type(database).__name__}"
        )
    conninfo = database if isinstance(database, str) else database.conninfo
    keywords = {} if isinstance(database, str) else database.kwargs or {}
    with suppress(psycopg.Error, ValueError):  # The error would quote the connection string.
        parameters = conninfo_to_dict(conninfo() if callable(conninfo) else conninfo)
        return parameters | (keywords() if callable(keywords) else keywords)
    raise InvalidArgument("database: expected a PostgreSQL URL or key=value connection string")


class _ProcessState:
    """The connections of one process. A forked child creates its own."""

    def __init__(self, database: str | ConnectionPool[Any], timeout_secs: float) -> None:
        self.connect_error: str | None = None
        self.has_connected = False
        self.pools: dict[bool, ConnectionPool[Any]] = {}
        """The pools that this store owns, by whether they are for advisory locks."""
        self.watchdog = Watchdog()
        self._database = database
        self._timeout_secs = timeout_secs
        self._lock_connections = WeakSet[psycopg.Connection[Any]]()
        self._process_id = os.getpid()

    def get_pool(self, for_locks: bool) -> ConnectionPool[Any]:
        if not for_locks and not isinstance(self._database, str):
            return self._database
        pool = self.pools.get(for_locks) or self.pools.setdefault(
            for_locks, self._create_pool(for_locks)
        )
        pool.open()
        return pool

    def _create_pool(self, for_locks: bool) -> ConnectionPool[Any]:
        state = self

        class Connection(psycopg.Connection[Any]):
            @classmethod
            def connect(cls, *_arguments: Any, **_keywords: Any) -> Self:
                defaults = {"connect_timeout": max(2, int(min(state._timeout_secs, 10)))}
                overrides = {"autocommit": True, "client_encoding": "utf8"}
                try:
                    parameters = _get_connection_parameters(state._database)
                    keywords: dict[str, Any] = defaults | parameters | overrides
                    connection = super().connect(**keywords)
                except psycopg.Error as error:
                    match = _SAFE_CONNECT_ERROR.search(str(error))
                    state.connect_error = match[0] if match else type(error).__name__
                else:
                    state.connect_error = None
                    state.has_connected = True
                    return connection
                raise psycopg.OperationalError(state.connect_error)  # The pool logs this error.

        return ConnectionPool(
            connection_class=Connection,
            min_size=1,
            max_size=1 if for_locks else _MAX_POOL_SIZE,
            open=False,
            configure=self._configure_lock_connection if for_locks else None,
            max_lifetime=float("inf") if for_locks else 3600,
            # Give up early, so that the next call reconnects without the pool's long backoff.
            reconnect_timeout=_RECONNECT_SECS,
            num_workers=1 if for_locks else 2,
        )

    def _configure_lock_connection(self, connection: psycopg.Connection[Any]) -> None:
        with register_for_fork(self):
            self._lock_connections.add(connection)
        with self.watchdog.watch(connection, time.monotonic() + self._timeout_secs):
            connection.execute(_SET_KEEPALIVES)

    def close_inherited(self) -> None:
        """Detach the socket without ending the parent's session, as `close` would."""
        for connection in self._lock_connections:
            if not connection.closed:
                with open(os.devnull, "rb") as null_device:
                    os.dup2(null_device.fileno(), connection.fileno(), inheritable=False)

    def close(self) -> None:
        if os.getpid() == self._process_id:
            for pool in list(self.pools.values()):
                pool.close(timeout=1)
            self.watchdog.stop()


class Database:
    """Runs operations on pooled connections, or on the dedicated connection for advisory locks."""

    def __init__(self, database: str | ConnectionPool[Any], timeout_secs: float) -> None:
        parameters = _get_connection_parameters(database)
        self.address = [parameters.get(key) for key in ("service", "host", "port", "dbname")]
        self.timeout_secs = timeout_secs
        self._database = database
        self._creator_process_id = os.getpid()
        self._states: dict[int, _ProcessState] = {}
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        for state in list(self._states.values()):
            state.close()

    def _get_state(self) -> _ProcessState:
        process_id = os.getpid()
        if self._is_closed:
            raise StorageError("the store is closed")
        if process_id != self._creator_process_id and not isinstance(self._database, str):
            raise StorageError(
                "the connection pool was created before the process forked; "
                "create a new pool and store in this process"
            )
        if process_id not in self._states:
            state = _ProcessState(self._database, self.timeout_secs)
            finalize(self, state.close)
            self._states.setdefault(process_id, state)
        return self._states[process_id]

    def run(self, operation: Callable[[Cursor], T], *, for_locks: bool = False) -> T:
        """Call `operation` until it succeeds or times out. It must be safe to repeat."""
        deadline = time.monotonic() + self.timeout_secs
        while True:
            state = self._get_state()
            try:
                return _run_once(state, state.get_pool(for_locks), operation, deadline)
            except _RetryNeeded:
                failure = self._get_final_error(state, deadline)
            except psycopg.Error as error:
                failure = _translate_error(error)
            # Raise outside the `except` block: psycopg's error references the password.
            if failure is not None:
                raise failure

    def _get_final_error(self, state: _ProcessState, deadline: float) -> PersistenceError | None:
        if state.connect_error and not state.has_connected:
            cause, state.connect_error = state.connect_error, None
            return StorageError(f"could not connect to PostgreSQL: {cause}")
        if time.monotonic() < deadline:
            return None
        cause = state.connect_error or "no response"
        return TimedOut(f"PostgreSQL timed out after {self.timeout_secs:g} seconds: {cause}")


class _RetryNeeded(Exception):
    """No connection was available, the connection broke, or the transaction was aborted."""


def _run_once(
    state: _ProcessState,
    pool: ConnectionPool[Any],
    operation: Callable[[Cursor], T],
    deadline: float,
) -> T:
    try:
        connection = pool.getconn(min(_RECONNECT_SECS, max(0.001, deadline - time.monotonic())))
    except PoolTimeout:
        raise _RetryNeeded from None
    try:
        with state.watchdog.watch(connection, deadline):
            try:
                result = operation(psycopg.Cursor(connection, row_factory=tuple_row))
                connection.commit()  # A caller's pool may not use autocommit.
                return result
            except BaseException:
                with suppress(psycopg.Error):
                    connection.rollback()
                raise
    except psycopg.Error as error:
        if time.monotonic() > deadline:
            connection.close()  # The watchdog may have shut down its socket.
        if connection.closed or isinstance(error, _RETRYABLE_ERRORS):
            raise _RetryNeeded from None
        raise
    finally:
        pool.putconn(connection)


def _translate_error(error: psycopg.Error) -> PersistenceError:
    # Use only the primary message, because the details can quote a run's text.
    message = error.diag.message_primary or type(error).__name__
    if isinstance(error, PoolClosed):
        return StorageError("the connection pool is closed")
    if isinstance(error, _MISSING_TABLE_ERRORS):
        return StorageError(f"the store's tables are missing; call create_tables() ({message})")
    if error.sqlstate == NEWER_FORMAT_SQLSTATE:
        return UnsupportedFormat(message)
    if isinstance(error, (errors.QueryCanceled, errors.LockNotAvailable)):
        return TimedOut(f"PostgreSQL: {message}")
    return StorageError(f"PostgreSQL: {message}")
