"""Waiting for a run to stop."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from leviath_persistence.codec.load import ANSWER_FILE, META_FILE, STAGES_FILE
from leviath_persistence.commit.answers import check_answer_size
from leviath_persistence.commit.loading import read_described_answer
from leviath_persistence.core.run_state import has_stopped
from leviath_persistence.errors import AnswerMissing, InvalidDocument, RunNotFound, TimedOut
from leviath_persistence.follow.poller import Poller, Subscriber
from leviath_persistence.models.generated import RunMeta
from leviath_persistence.store.disk.names import JOURNAL
from leviath_persistence.store.disk.signatures import FileSignature, get_non_racy_signature
from leviath_persistence.store.reading import leviath_runs
from leviath_persistence.store.reading.loading import open_existing_run
from leviath_persistence.store.run_store import RunStore, require_directory_store
from leviath_persistence.store_base.ids import check_run_id

_FIRST_POLL_TIMEOUT_SECS = 0.25


class RunResult(NamedTuple):
    """A stopped run. `meta.status` is its outcome, and `answer` is None if it has no answer."""

    meta: RunMeta
    answer: str | None


class _Waiter(Subscriber):
    def __init__(self, run_id: str, interval_secs: float) -> None:
        super().__init__(interval_secs)
        self.run_id = run_id
        self.result: RunResult | None = None
        self.state: str | None = None
        """A description of the last poll's result, for the timeout message."""
        self.signature: FileSignature | None = None
        """The run's signature at the last poll. The run is read only when it changes."""
        self.stopped_at: float | None = None


class _RunPoller(Poller[_Waiter]):
    def poll(self, subscribers: list[_Waiter], only_new_subscribers: bool) -> None:
        waiters_by_run_id = defaultdict(list)
        for waiter in subscribers:
            if waiter.result is None and waiter.error is None:
                waiters_by_run_id[waiter.run_id].append(waiter)
        root = str(self.store.root)
        now_ns = time.time_ns()
        for run_id, waiters in waiters_by_run_id.items():
            signature = _get_run_signature(f"{root}/{run_id}", now_ns)
            if signature is None or any(waiter.signature != signature for waiter in waiters):
                self._poll_run(run_id, waiters, signature)

    def _poll_run(
        self, run_id: str, waiters: list[_Waiter], signature: FileSignature | None
    ) -> None:
        first = waiters[0]
        result = None
        error: Exception | None = None
        try:
            state = "has not stopped"
            if has_stopped(self.store.load_meta(run_id)):
                state = "has stopped, but not all its files are on disk"
                signature = None  # The signature does not cover those files, so poll again.
                first.stopped_at = first.stopped_at or time.monotonic()
                result = self._try_load_result(run_id, first.stopped_at)
        except RunNotFound as not_found_error:
            state = "does not exist"
            if first.state not in (None, state):  # The run existed earlier, so it was deleted.
                error = not_found_error
        except Exception as failure:
            error = failure
        for waiter in waiters:
            is_first_poll = waiter.state is None
            waiter.state = state
            waiter.signature = signature
            waiter.result = result
            waiter.error = error
            if result or error or is_first_poll:
                waiter.wake()

    def _try_load_result(self, run_id: str, stopped_at: float) -> RunResult | None:
        is_within_grace_period = time.monotonic() - stopped_at < leviath_runs.GRACE_SECS
        with open_existing_run(self.store.directory, run_id, STAGES_FILE, ANSWER_FILE) as run:
            if not has_stopped(run.meta) or (
                is_within_grace_period and leviath_runs.is_partially_written(run)
            ):
                return None
            try:
                answer = read_described_answer(run)
                check_answer_size(run.meta, None if answer is None else len(answer.encode()))
            except (AnswerMissing, InvalidDocument):
                if is_within_grace_period:  # The answer file may still be missing or stale.
                    return None
                raise
            return RunResult(run.meta, answer)


def _get_run_signature(directory: str, now_ns: int) -> FileSignature | None:
    """Return the run's change signature: None if it is racy, and () if the run does not exist.

    It includes the journal's size, because a writer may crash before it replaces `meta.json`.
    """
    try:
        meta = get_non_racy_signature(now_ns, os.lstat(f"{directory}/{META_FILE}"))
    except OSError:
        return None if os.path.lexists(directory) else ()
    if meta is None:
        return None
    with suppress(OSError):
        return (*meta, os.lstat(f"{directory}/{JOURNAL}").st_size)
    return meta


async def wait_for_run(
    store: RunStore, run_id: str, *, timeout_secs: float | None, interval_secs: float = 0.1
) -> RunResult:
    """Wait until a run stops, and return its meta and answer.

    The wait continues while the run does not exist yet or is interrupted. `timeout_secs=None` waits
    indefinitely, and `interval_secs` is the poll interval. Raises `TimedOut` on timeout, and
    `RunNotFound` if the run is deleted during the wait.
    """
    import asyncio

    require_directory_store(store, "wait_for_run")
    check_run_id(run_id)
    waiter = _Waiter(run_id, interval_secs)
    deadline = first_deadline = None
    if timeout_secs is not None:
        now = asyncio.get_running_loop().time()
        deadline = now + timeout_secs
        # Even with a timeout of 0, allow time for one poll.
        first_deadline = max(deadline, now + _FIRST_POLL_TIMEOUT_SECS)
    with _RunPoller.get_instance(store).subscribe(waiter):
        try:
            async with asyncio.timeout_at(first_deadline) as timeout:
                await waiter.wait_until_woken()
                if not timeout.expired():
                    timeout.reschedule(deadline)
                while waiter.result is None:
                    await waiter.wait_until_woken()
        except TimeoutError as error:
            if error is waiter.error:
                raise
    if waiter.result is None:
        state = waiter.state or "could not be polled"
        raise TimedOut(f"timed out after {timeout_secs} seconds: run {run_id!r} {state}")
    return waiter.result
