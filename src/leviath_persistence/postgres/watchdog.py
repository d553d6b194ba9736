"""Client-side timeouts. libpq has none for a query, so a frozen server would block forever."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psycopg

_POLL_INTERVAL_SECS = 0.1


@dataclass(eq=False)
class _Call:
    connection: psycopg.Connection[Any]
    socket_fd: int
    deadline: float
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Keeps the connection from being reused while it is aborted."""


class Watchdog:
    """Aborts the connection of each call that exceeds its deadline."""

    def __init__(self) -> None:
        self._calls: set[_Call] = set()
        self._is_stopped = False
        threading.Thread(target=self._run_thread, name="postgres-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True

    @contextmanager
    def watch(self, connection: psycopg.Connection[Any], deadline: float) -> Iterator[None]:
        call = _Call(connection, connection.fileno(), deadline)
        try:
            self._calls.add(call)
            yield
        finally:
            with call.lock:
                self._calls.discard(call)

    def _run_thread(self) -> None:
        while self._calls or not self._is_stopped:
            time.sleep(_POLL_INTERVAL_SECS)
            for call in self._calls.copy():
                if time.monotonic() > call.deadline:
                    self._abort(call)

    def _abort(self, call: _Call) -> None:
        with call.lock:
            if call not in self._calls or call.connection.closed:
                return
            self._calls.discard(call)
            with suppress(OSError), socket.socket(fileno=socket.dup(call.socket_fd)) as duplicate:
                # A statement that waits for a lock would outlive its connection.
                if psycopg.capabilities.has_cancel_safe():
                    with suppress(psycopg.Error):
                        call.connection.cancel_safe(timeout=_POLL_INTERVAL_SECS)
                duplicate.shutdown(socket.SHUT_RDWR)
