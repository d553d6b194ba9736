"""The threads of a write lane.

The scheduler thread owns the queue, and other threads send it messages. Callers therefore hold no
lock that the lane needs, and neither Ctrl-C nor a signal handler can deadlock it. Each writer
thread writes one run at a time, and requeues a locked run. A separate thread calls `on_error`.
"""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from leviath_persistence.errors import LaneFull, PersistenceError, RunConflict
from leviath_persistence.host.backlog import Backlog
from leviath_persistence.host.failures import to_run_error
from leviath_persistence.host.job import FailureKey, FlushRequest, Job, WriteResult
from leviath_persistence.store.disk.runs_directory import should_wait_for_locks
from leviath_persistence.store.run_store import RunStore
from leviath_persistence.store.saving.queued import QueuedSave

_WRITER_THREAD_COUNT = 8
_RETRY_SECS = 1.0
_LOCK_RETRY_SECS = 0.02
_MAX_INBOX_LENGTH = 128

log = logging.getLogger("leviath_persistence")

T = TypeVar("T")
Task = Callable[[], object]
# Never import `SimpleQueue` by name: gevent may replace the class after this module is imported.
TaskQueue: TypeAlias = "queue.SimpleQueue[Task | None]"


def _invoke_callback(callback: Callable[..., T], *arguments: object) -> T | None:
    try:
        return callback(*arguments)
    except BaseException:  # Even `sys.exit` in a callback must not terminate a lane thread.
        log.exception("a write lane callback failed")
        return None


def _run_tasks(tasks: TaskQueue) -> None:
    while task := tasks.get():
        task()
        del task  # It may reference an entire window.


class _StartedJob(NamedTuple):
    """The sizes of a job at the time when a writer thread started it."""

    line_bytes: int
    retained_bytes: int
    has_saves: bool


class Scheduler:
    """Only `send`, `report`, `is_own_thread`, `join` and the public attributes are thread-safe."""

    def __init__(
        self,
        store: RunStore,
        on_error: Callable[[PersistenceError], object],
        max_retained_bytes: int,
    ) -> None:
        self.failures: dict[FailureKey, PersistenceError] = {}
        self.written_line_bytes = 0
        self.has_ended = False
        self._store = store
        self._on_error = on_error
        self._max_retained_bytes = max_retained_bytes
        self._retained_bytes = 0
        """The total size of the retained snapshots in all jobs."""
        self._overflowing_run_ids: set[str] = set()
        """The runs whose overflow was reported to `on_error`, until their backlog drains."""

        # One task queue for each kind of thread. None tells a thread to exit.
        self._inbox: TaskQueue = queue.SimpleQueue()
        self._writes: TaskQueue = queue.SimpleQueue()
        self._reports: TaskQueue = queue.SimpleQueue()

        # Keyed by run id. A queued run is ready, awaits a retry, or has an earlier job running.
        self._queued: dict[str, Job] = {}
        self._ready: deque[str] = deque()
        self._retry_at: dict[str, float] = {}
        self._running: dict[str, _StartedJob] = {}
        self._pending_flush_count = 0
        self._is_closing = False

        thread_targets: list[Task] = [
            self._run_scheduler_thread,
            partial(_run_tasks, self._reports),
        ]
        thread_targets += [self._run_writer_thread] * _WRITER_THREAD_COUNT
        self._threads = [
            threading.Thread(target=target, name="write-lane", daemon=True)
            for target in thread_targets
        ]
        for thread in self._threads:
            thread.start()

    def send(self, method: Callable[..., None], *arguments: Any) -> None:
        """Call `method` (`add`, `poll_runs` or `flush`) on the scheduler thread."""
        self._inbox.put(partial(method, *arguments))
        if self._inbox.qsize() > _MAX_INBOX_LENGTH:
            time.sleep(0.0001)  # Release the GIL, so that the scheduler can drain its inbox.

    def report(self, error: PersistenceError) -> None:
        self._reports.put(partial(_invoke_callback, self._on_error, error))

    def is_own_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def join(self) -> None:
        for thread in self._threads:
            thread.join(1)  # Bounded, because a signal handler may be blocking `on_error`.

    # Messages

    def add(self, job: Job) -> None:
        if job.run_id in self._queued:
            self._merge_jobs(self._queued[job.run_id], job)
            return
        self._queued[job.run_id] = job
        if job.run_id not in self._running:
            self._ready.append(job.run_id)

    def _merge_jobs(self, job: Job, newer: Job) -> None:
        other_jobs_bytes = (
            self._retained_bytes - job.backlog.retained_bytes - newer.backlog.retained_bytes
        )
        is_lossless = job.merge(newer, self._max_retained_bytes - other_jobs_bytes)
        self._retained_bytes = other_jobs_bytes + job.backlog.retained_bytes
        if not is_lossless and job.run_id not in self._overflowing_run_ids:
            self._overflowing_run_ids.add(job.run_id)
            cause = (
                f"queued snapshots exceed max_backlog_bytes ({self._max_retained_bytes}), so "
                "the history will lack some entries; the newest state and every model call "
                "are still saved"
            )
            self.report(to_run_error(LaneFull(cause), job.run_id))

    def poll_runs(self, latest: Sequence[QueuedSave]) -> None:
        """Queue a repeated save for each run whose `meta.json` another writer has changed."""
        for save in latest:
            run_id = save.snapshot.meta.run_id
            queued = self._queued.get(run_id)
            running = self._running.get(run_id)
            if (queued and queued.backlog.saves) or (running and running.has_saves):
                continue  # The pending save detects the change.
            repeated_snapshot = self._store.saver.get_snapshot_to_repeat(save.snapshot)
            if repeated_snapshot:
                self.add(Job(run_id, Backlog(QueuedSave(repeated_snapshot, save.on_conflict))))

    def flush(self, flush: FlushRequest) -> None:
        run_ids = self._running.keys() | self._queued.keys()
        self._pending_flush_count += 1
        flush.remaining_run_count = len(run_ids)
        for run_id in run_ids:
            self.add(Job(run_id, flushes=[flush]))
        self._ready.extend(self._retry_at.keys())  # A flush retries immediately.
        self._retry_at.clear()
        self._complete_flush_if_done(flush)

    def _finish_job(self, job: Job, write_results: list[WriteResult]) -> None:
        for write_result in write_results:
            self._record_result(write_result)
        started = self._running.pop(job.run_id)
        self.written_line_bytes += started.line_bytes - job.line_bytes
        self._retained_bytes -= started.retained_bytes - job.backlog.retained_bytes
        if job.locked_since is None:  # A flush waits for a lock, but not for a failure to clear.
            while job.flushes:
                flush = job.flushes.pop()
                flush.remaining_run_count -= 1
                self._complete_flush_if_done(flush)
        if not job.is_done:
            self._requeue_job(job)
        elif job.run_id in self._queued:
            self._ready.append(job.run_id)
        else:
            self._overflowing_run_ids.discard(job.run_id)

    def _requeue_job(self, job: Job) -> None:
        if job.run_id in self._queued:
            self._merge_jobs(job, self._queued[job.run_id])
        self._queued[job.run_id] = job
        if job.locked_since is not None:
            self._retry_at[job.run_id] = time.monotonic() + _LOCK_RETRY_SECS
        elif job.flushes:  # A flush began after the job started, and needs its own attempt.
            self._ready.append(job.run_id)
        else:
            self._retry_at[job.run_id] = time.monotonic() + _RETRY_SECS

    def _record_result(self, write_result: WriteResult) -> None:
        failure_key, error, on_conflict = write_result
        if error is None:
            self.failures.pop(failure_key, None)
            return
        self.report(error)
        if isinstance(error, RunConflict) and on_conflict is not None:
            if _invoke_callback(on_conflict, error) is True:
                return
        self.failures[failure_key] = error

    def _complete_flush_if_done(self, flush: FlushRequest) -> None:
        if not flush.remaining_run_count:
            self._pending_flush_count -= 1
            if flush.is_close:
                self._is_closing = True
            _invoke_callback(flush.on_written)
            self._reports.put(partial(_invoke_callback, flush.on_reported))

    # Threads

    def _run_scheduler_thread(self) -> None:
        while self._pending_flush_count or not self._is_closing:
            with suppress(queue.Empty):
                self._handle_next_message(self._get_secs_until_retry())
            for _ in range(self._inbox.qsize()):
                self._handle_next_message(0)
            self._start_writes()
        self._shut_down()

    def _get_secs_until_retry(self) -> float | None:
        if not self._retry_at:
            return None
        return max(0, min(self._retry_at.values()) - time.monotonic())

    def _shut_down(self) -> None:
        self.has_ended = True
        while not self._inbox.empty():  # These were sent before `has_ended` was set.
            self._handle_next_message(0)
        for flush in {flush for job in self._queued.values() for flush in job.flushes}:
            flush.remaining_run_count = 0
            self._complete_flush_if_done(flush)
        self._queued.clear()
        self._reports.put(None)
        for _ in range(_WRITER_THREAD_COUNT):
            self._writes.put(None)

    def _handle_next_message(self, timeout_secs: float | None) -> None:
        message = self._inbox.get(timeout=timeout_secs)
        if message:
            message()

    def _start_writes(self) -> None:
        now = time.monotonic()
        for run_id in [
            run_id for run_id, retry_time in self._retry_at.items() if retry_time <= now
        ]:
            del self._retry_at[run_id]
            self._ready.append(run_id)
        while self._ready and len(self._running) < _WRITER_THREAD_COUNT:
            job = self._queued.pop(self._ready.popleft())
            started = _StartedJob(
                job.line_bytes, job.backlog.retained_bytes, bool(job.backlog.saves)
            )
            self._running[job.run_id] = started
            self._writes.put(partial(self._write_job, job))

    def _run_writer_thread(self) -> None:
        should_wait_for_locks.set(False)
        _run_tasks(self._writes)

    def _write_job(self, job: Job) -> None:
        write_results = list(job.write(self._store))
        self._inbox.put(partial(self._finish_job, job, write_results))
