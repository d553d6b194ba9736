"""Mutual exclusion for a run: `hold`.

A store's lock can only be polled, so the waiters of one store form a queue, and only
the first of them polls.
"""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress

from leviath_persistence.commit.conflict_rules import OWNED_BY_LEVIATH
from leviath_persistence.core.agent import Agent, advance_agent
from leviath_persistence.core.mapping.agent import restore_agent, snapshot_agent
from leviath_persistence.core.snapshot import get_lineage
from leviath_persistence.core.status import clock_runs
from leviath_persistence.errors import (
    InvalidArgument,
    PersistenceError,
    RunCancelled,
    RunIdInUse,
    RunNotFound,
    TimedOut,
)
from leviath_persistence.host.changes import Fingerprint, copy_fingerprint, has_any_change
from leviath_persistence.host.failures import raise_or_add_note, to_run_error
from leviath_persistence.host.threads import run_in_thread
from leviath_persistence.store_base.ids import check_run_id, is_generated_run_id
from leviath_persistence.store_base.store import Store

_INITIAL_BACKOFF_SECS = 0.0005
_MAX_BACKOFF_SECS = 0.005
_MAX_WAIT_SECS = 0.2  # On Windows, Ctrl-C does not interrupt a wait.


def hold(
    store: Store,
    run_id: str,
    *,
    start: Callable[[], Agent] | None = None,
    timeout_secs: float | None = 5,
) -> "Hold":
    """Lock a run and yield its `Agent`, in `with` or `async with`. Works with either store.

    The run is loaded after the lock is acquired, or created by calling `start` if it does not
    exist. Changes are saved on exit, even after an exception. If the run was cancelled in the
    meantime, they are saved as cancelled and `RunCancelled` is raised.

    Raises `TimedOut` if the lock is not acquired within `timeout_secs` (None waits indefinitely),
    `RunNotFound` if there is no run and no `start`, and a `RunConflict` as `save` does.
    """
    check_run_id(run_id)
    return Hold(store, run_id, start, float("inf") if timeout_secs is None else timeout_secs)


class Hold:
    def __init__(
        self, store: Store, run_id: str, start: Callable[[], Agent] | None, timeout_secs: float
    ) -> None:
        self._store = store
        self._run_id = run_id
        self._start = start
        self._timeout_secs = timeout_secs
        self._lock = store.create_hold_lock(run_id)
        # One queue for all runs. It is keyed by process id, because a fork does not copy the
        # waiters.
        self._queue: list[Hold] = store.shared.setdefault((Hold, os.getpid()), [])
        self._loaded_fingerprint: Fingerprint | None = None

    def __enter__(self) -> Agent:
        try:
            for backoff_secs in self._iterate_backoffs():
                if not self._is_first.done():
                    wait([self._is_first], min(self._get_remaining_secs(), _MAX_WAIT_SECS))
                elif self._try_acquire_run():
                    break
                else:
                    time.sleep(backoff_secs)
            return self._agent
        except BaseException:
            self._lock.release()
            self._leave_queue()
            raise

    def __exit__(self, _type: object, exc_value: BaseException | None, _traceback: object) -> None:
        try:
            self._save_and_release(exc_value)
        finally:
            self._leave_queue()

    async def __aenter__(self) -> Agent:
        import asyncio  # Imported lazily: it is slow to import, and already loaded here.

        try:
            for backoff_secs in self._iterate_backoffs():
                if not self._is_first.done():
                    is_first = asyncio.wrap_future(self._is_first)
                    await asyncio.wait([is_first], timeout=self._get_remaining_secs())
                elif await run_in_thread(self._try_acquire_run):
                    break
                else:
                    await asyncio.sleep(backoff_secs)
            return self._agent
        except BaseException as error:
            try:
                if not isinstance(error, GeneratorExit):  # A closed coroutine cannot await.
                    await run_in_thread(self._lock.release)
            finally:
                self._lock.release()
                self._leave_queue()
            raise

    async def __aexit__(
        self, _type: object, exc_value: BaseException | None, _traceback: object
    ) -> None:
        try:
            await run_in_thread(lambda: self._save_and_release(exc_value))
        finally:
            self._lock.release()  # In case no thread could be started.
            self._leave_queue()

    # Waiting

    def _iterate_backoffs(self) -> Iterator[float]:
        """Join the queue, and yield the backoff for each attempt.

        Raises `TimedOut` at the deadline.
        """
        self._deadline = time.monotonic() + self._timeout_secs
        self._is_first: Future[None] = Future()
        self._queue.append(self)
        self._wake_first_waiter()
        backoff_secs = _INITIAL_BACKOFF_SECS
        yield backoff_secs
        while self._get_remaining_secs():
            backoff_secs = min(2 * backoff_secs, _MAX_BACKOFF_SECS)
            yield backoff_secs
        raise TimedOut(
            f"timed out after {self._timeout_secs:g} seconds: run {self._run_id!r} is still held"
        )

    def _get_remaining_secs(self) -> float:
        """Return the time to the deadline, capped at an hour: some waits reject infinity."""
        return min(max(0, self._deadline - time.monotonic()), 3600)

    def _wake_first_waiter(self) -> None:
        for waiter in self._queue.copy():
            if waiter._run_id == self._run_id:
                with suppress(InvalidStateError):  # The waiter is already awake.
                    waiter._is_first.set_result(None)
                return

    def _leave_queue(self) -> None:
        with suppress(ValueError):
            self._queue.remove(self)
        self._wake_first_waiter()

    # Holding

    def _try_acquire_run(self) -> bool:
        if not self._lock.try_acquire(create=self._start is not None):
            return False
        try:
            self._agent = self._load_agent()
            self._loaded_fingerprint = copy_fingerprint(self._agent)
            return True
        except RunNotFound:
            if self._start is None:
                raise
        self._agent = self._start_agent(self._start)
        self._loaded_fingerprint = None
        return True

    def _load_agent(self) -> Agent:
        snapshot = self._store.load(self._run_id)
        other_id = snapshot.meta.run_id
        if other_id != self._run_id:
            raise RunIdInUse(f"the directory {self._run_id!r} is a copy of run {other_id!r}")
        # Only a run that Leviath owns has no state id. Fail before the caller pays for a model
        # call.
        if not get_lineage(snapshot).loaded_state_ids:
            raise OWNED_BY_LEVIATH.build_error(self._run_id)
        agent = restore_agent(snapshot)
        if clock_runs(agent.state.status, agent.state.waiting_on):
            advance_agent(agent, int(time.time()))  # The time inside the block is working time.
        return agent

    def _start_agent(self, start: Callable[[], Agent]) -> Agent:
        self._store.committer.expect_new_run(self._run_id)
        agent = start()
        metadata = agent.metadata
        if not metadata.parent_run_id and is_generated_run_id(metadata.run_id, metadata.started_at):
            # `start_agent` generated the id, because `start` passed none.
            metadata.run_id = self._run_id
        if metadata.run_id != self._run_id:
            raise InvalidArgument(
                f"start returned an agent for run {metadata.run_id!r}; expected {self._run_id!r}"
            )
        return agent

    def _save_and_release(self, exc_value: BaseException | None) -> None:
        try:
            if self._may_have_unsaved_changes():
                self._save()
        except RunCancelled as cancel_error:
            self._save_as_cancelled(cancel_error, exc_value)
        except PersistenceError as failure:
            raise_or_add_note(to_run_error(failure, self._run_id), exc_value)
        finally:
            self._lock.release()

    def _may_have_unsaved_changes(self) -> bool:
        # After a snapshot, the store may have a change that the agent has since reverted.
        if self._loaded_fingerprint is None or self._agent.metadata.writer.latest.snapshot_ids:
            return True
        return has_any_change(self._agent, self._loaded_fingerprint)

    def _save(self) -> None:
        self._store.save(snapshot_agent(self._agent, int(time.time())))

    def _save_as_cancelled(
        self, cancel_error: RunCancelled, exc_value: BaseException | None
    ) -> None:
        """Save the already billed turn, and leave the run cancelled."""
        cancel_error.run_id = self._run_id
        self._agent.cancel()
        try:
            self._save()
        except PersistenceError as failure:
            (exc_value or cancel_error).add_note(f"the last turn was not saved: {failure}")
        if exc_value is None:
            raise cancel_error
        if not isinstance(exc_value, RunCancelled):
            exc_value.add_note(f"meanwhile, {cancel_error}")
