"""The write lane, which saves snapshots in the background."""

import atexit
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Self
from weakref import WeakValueDictionary

from leviath_persistence.core.snapshot import Snapshot, require_snapshot
from leviath_persistence.core.text import encode_utf8
from leviath_persistence.errors import (
    InvalidArgument,
    LaneClosed,
    LaneFull,
    PersistenceError,
    StorageError,
    TimedOut,
)
from leviath_persistence.host.backlog import Backlog
from leviath_persistence.host.failures import is_retryable, raise_or_add_note, to_run_error
from leviath_persistence.host.job import FailureKey, FlushRequest, Job, QueuedLines
from leviath_persistence.host.scheduler import Scheduler, log
from leviath_persistence.store.disk.names import Pane, get_log_location
from leviath_persistence.store.disk.run_claims import RunClaims
from leviath_persistence.store.run_store import RunStore, require_directory_store
from leviath_persistence.store.saving.queued import ConflictHandler, QueuedSave
from leviath_persistence.store_base.ids import check_run_id

if TYPE_CHECKING:
    import asyncio

DEFAULT_MAX_BACKLOG_BYTES = 64 * 1024 * 1024
_LINE_OVERHEAD_BYTES = 64
_REPORT_TIMEOUT_SECS = 1.0
_MAX_FAILURES_IN_NOTES = 10


def _log_error(error: PersistenceError) -> None:
    log.error("run %r was not saved: %s: %r", error.run_id, type(error).__name__, str(error))


class WriteLane:
    """Saves snapshots to `store` on background threads. Use it in `with` or `async with`.

    `on_error` is called on a lane thread for each failure; the default logs it. `max_backlog_bytes`
    limits the queued log lines and, separately, the older snapshots that are retained because they
    have entries which the newest lacks.
    """

    def __init__(
        self,
        store: RunStore,
        on_error: Callable[[PersistenceError], object] | None = None,
        *,
        max_backlog_bytes: int = DEFAULT_MAX_BACKLOG_BYTES,
    ) -> None:
        require_directory_store(store, "WriteLane")
        self.store = store
        self._max_backlog_bytes = max_backlog_bytes
        # Each thread counts its own queued bytes, so that no lock is needed.
        self._line_bytes_by_thread = defaultdict[int, int](int)
        self._conflict_handlers = WeakValueDictionary[str, ConflictHandler]()
        self._unsaved_agents: dict[FailureKey, PersistenceError] = {}
        self._claims = RunClaims(store.directory)
        self._is_closed = False
        self._pid = os.getpid()
        self._scheduler = Scheduler(store, on_error or _log_error, max_backlog_bytes)
        atexit.register(self.close)

    def submit(self, snapshot: Snapshot, *, on_conflict: ConflictHandler | None = None) -> None:
        """Queue `snapshot` without blocking. It replaces an older queued snapshot if possible.

        `on_conflict` is called on a lane thread for a conflict of this snapshot and, while the
        caller references the callback, of the run's log lines. If it returns True, `flush` does not
        raise that conflict. Raises `LaneClosed` after `close`.
        """
        require_snapshot(snapshot)
        run_id = snapshot.meta.run_id
        check_run_id(run_id)
        if on_conflict is not None:
            self._conflict_handlers[run_id] = on_conflict
        save = QueuedSave(snapshot, on_conflict)
        self.store.saver.queued_saves.add(save)
        self._send_message(self._scheduler.add, Job(run_id, Backlog(save)))

    def append_line(self, run_id: str, stage_index: int, line: str, pane: Pane = "output") -> None:
        """Queue a line for a stage's Output or Logs pane.

        Raises `LaneFull` if the backlog is full.
        """
        check_run_id(run_id)
        _, file_name = get_log_location(stage_index, pane)
        size = len(encode_utf8(line, file_name)) + _LINE_OVERHEAD_BYTES
        total_queued_bytes = sum(self._line_bytes_by_thread.copy().values())
        backlog = total_queued_bytes - self._scheduler.written_line_bytes
        if backlog + size > self._max_backlog_bytes:
            raise LaneFull(
                f"queued log lines would exceed max_backlog_bytes ({self._max_backlog_bytes})"
            )
        lines = QueuedLines([line], size, self._conflict_handlers.get(run_id))
        self._send_message(self._scheduler.add, Job(run_id, lines={(stage_index, pane): lines}))
        thread = threading.get_ident()
        self._line_bytes_by_thread[thread] += size

    def flush(self, timeout_secs: float | None = None) -> None:
        """Wait until all queued writes have been attempted, and raise the first that failed.

        Raises `TimedOut` after `timeout_secs`, and `InvalidArgument` if called from a lane
        callback.
        """
        self._wait_for_flush(timeout_secs, is_close=False)
        self._raise_failures()

    async def aflush(self) -> None:
        """Like `flush`, but without blocking the event loop."""
        await self._start_async_flush(is_close=False).wait()
        self._raise_failures()

    def close(self) -> None:
        """Flush and stop the lane, and raise the first write that failed."""
        if os.getpid() != self._pid:
            return  # The queue belongs to the parent process.
        self._wait_for_flush(None, is_close=True)
        self._scheduler.join()
        self._claims.close()
        atexit.unregister(self.close)
        self._raise_failures()

    async def aclose(self) -> None:
        """Like `close`, but without blocking the event loop. Cancellation waits for the flush."""
        import asyncio  # Imported lazily: it is slow to import, and already loaded here.

        drained = self._start_async_flush(is_close=True)
        cancelled = None
        while True:
            try:
                await drained.wait()
                break
            except asyncio.CancelledError as error:
                cancelled = error
        self._claims.close()
        atexit.unregister(self.close)
        if cancelled is not None:
            raise cancelled
        self._raise_failures()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, exc_value: BaseException | None, _traceback: object) -> None:
        try:
            self.close()
        except PersistenceError as failure:
            raise_or_add_note(failure, exc_value)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, _type: object, exc_value: BaseException | None, _traceback: object
    ) -> None:
        try:
            await self.aclose()
        except PersistenceError as failure:
            raise_or_add_note(failure, exc_value)

    # Internal interface for the dispatcher

    def report_unsaved(
        self, failure_key: FailureKey, error: PersistenceError, is_persistent: bool
    ) -> None:
        """Not public. Make the next flush raise `error`, or every flush if `is_persistent`."""
        self._unsaved_agents.pop(failure_key, None)
        if is_persistent:
            self._unsaved_agents[failure_key] = error
        else:
            self._scheduler.failures[failure_key] = error
        self._scheduler.report(error)

    def clear_unsaved_error(self, failure_key: FailureKey) -> None:
        """Not public. Withdraw a persistent error."""
        self._unsaved_agents.pop(failure_key, None)

    def claim_run(self, run_id: str) -> str | None:
        """Not public. Claim a run, and return the claim, or None after a storage error."""
        self._check_open()
        try:
            return self._claims.add(run_id)
        except StorageError as error:
            self._scheduler.report(to_run_error(error, run_id))
            return None

    def release_claim(self, run_id: str, claim: str) -> None:
        """Not public. Remove `claim` after all queued writes of the run."""
        with suppress(LaneClosed):  # `close` has removed every claim.
            self._send_message(self._scheduler.add, Job(run_id, released_claims=[claim]))

    def poll_runs(self, latest: list[QueuedSave]) -> None:
        """Not public. Poll the runs for a cancel, a deletion or an interrupted status."""
        self._send_message(self._scheduler.poll_runs, latest)

    # Communication with the scheduler

    def _send_message(self, method: Callable[..., None], message: object) -> None:
        self._check_open()
        self._scheduler.send(method, message)
        self._check_open()  # Another thread may have closed the lane concurrently.

    def _check_open(self) -> None:
        self._check_process()
        if self._is_closed:
            raise LaneClosed("the lane is closed")

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise LaneClosed(
                "the lane was created before the process forked; create a new one in this process"
            )

    def _start_flush(self, flush: FlushRequest) -> bool:
        """Send `flush` to the scheduler. Return False if the scheduler has already exited."""
        self._check_process()
        if self._scheduler.is_own_thread():
            raise InvalidArgument("a lane cannot be flushed or closed from its own callback")
        if flush.is_close:
            self._is_closed = True
        if not self._scheduler.has_ended:
            self._scheduler.send(self._scheduler.flush, flush)
        return not self._scheduler.has_ended

    def _wait_for_flush(self, timeout_secs: float | None, is_close: bool) -> None:
        # Signal through a queue, which unlike an `Event` is safe in a signal handler.
        signals: queue.SimpleQueue[bool] = queue.SimpleQueue()
        signal = partial(signals.put, True)
        if not self._start_flush(
            FlushRequest(on_written=signal, on_reported=signal, is_close=is_close)
        ):
            return
        deadline = time.monotonic() + (float("inf") if timeout_secs is None else timeout_secs)
        # Wait in short intervals, because on Windows Ctrl-C does not interrupt a wait.
        while not _wait_for_signal(signals, min(0.2, max(0, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                raise TimedOut(f"timed out after {timeout_secs} seconds: the lane is still writing")
        # Bound the wait for `on_error`: inside a signal handler, it may need a lock that the
        # interrupted code holds.
        _wait_for_signal(signals, _REPORT_TIMEOUT_SECS)

    def _start_async_flush(self, is_close: bool) -> "asyncio.Event":
        import asyncio

        loop = asyncio.get_running_loop()
        done = asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The waiter was cancelled, and its loop is closed.
                loop.call_soon_threadsafe(done.set)

        if not self._start_flush(
            FlushRequest(on_written=lambda: None, on_reported=wake, is_close=is_close)
        ):
            done.set()
        return done

    def _raise_failures(self) -> None:
        recorded_failures = self._scheduler.failures
        failures = recorded_failures.copy() | self._unsaved_agents.copy()
        # Every flush raises a failure that is being retried. Other failures are raised once.
        for failure_key, error in failures.items():
            if self._is_closed or not is_retryable(error):
                recorded_failures.pop(failure_key, None)
        if self._is_closed:
            self._unsaved_agents.clear()
        if failures:
            first, *others = failures.values()
            listed_failures = others[:_MAX_FAILURES_IN_NOTES]
            first.__notes__ = [
                f"also not saved: run {failure.run_id!r}: {failure}" for failure in listed_failures
            ]
            if len(others) > len(listed_failures):
                first.add_note(f"and {len(others) - len(listed_failures)} more")
            raise first.with_traceback(None)


def _wait_for_signal(signals: "queue.SimpleQueue[bool]", timeout_secs: float) -> bool:
    with suppress(queue.Empty):
        return signals.get(timeout=timeout_secs)
    return False
