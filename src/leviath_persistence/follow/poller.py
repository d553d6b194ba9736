"""The polling thread that all subscribers of a store share.

It runs only while there are subscribers. It stores results on each subscriber and wakes its event
loop, so it never blocks on a subscriber and uses no thread of asyncio's executor.
"""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Generic, Self, TypeVar

from leviath_persistence.store.run_store import RunStore

_MIN_INTERVAL_SECS = 0.001


class Subscriber:
    """A subscription to a poller. Create it on the event loop that it must wake."""

    def __init__(self, interval_secs: float) -> None:
        import asyncio  # Imported lazily: it is slow to import, and already loaded here.

        self.interval_secs = max(interval_secs, _MIN_INTERVAL_SECS)
        self.error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()
        self._is_woken = False

    def wake(self) -> None:
        if not self._is_woken:  # Coalesce wake-ups while the loop is busy.
            self._is_woken = True
            with suppress(RuntimeError):  # The event loop is closed.
                self._loop.call_soon_threadsafe(self._event.set)

    async def wait_until_woken(self) -> None:
        await self._event.wait()
        self._event.clear()
        self._is_woken = False
        if self.error is not None:
            raise self.error


S = TypeVar("S", bound=Subscriber)


class Poller(ABC, Generic[S]):
    def __init__(self, store: RunStore) -> None:
        self.store = store
        self._subscribers: dict[S, None] = {}  # An insertion-ordered set.
        self._new_subscribers: list[S] = []
        # Reentrant, because the garbage collector may close an abandoned subscription at any time.
        self._condition = threading.Condition(threading.RLock())
        self._is_running = False

    @classmethod
    def get_instance(cls, store: RunStore) -> Self:
        # Keyed by process id, because a fork copies the poller but not its thread.
        poll: Self = store.shared.setdefault((cls, os.getpid()), cls(store))
        return poll

    @abstractmethod
    def poll(self, subscribers: list[S], only_new_subscribers: bool) -> None:
        """Poll once, on the poller's thread. New subscribers are polled immediately."""

    def clear_cache(self) -> None:
        """Discard the state cached between polls. Called when the last subscriber leaves."""

    @contextmanager
    def subscribe(self, subscriber: S) -> Iterator[None]:
        with self._condition:
            if not self._is_running:
                threading.Thread(target=self._run_thread, name="run-follower", daemon=True).start()
                self._is_running = True
            self._subscribers[subscriber] = None
            self._new_subscribers.append(subscriber)
            self._condition.notify()
        try:
            yield
        finally:
            with self._condition:
                del self._subscribers[subscriber]
                if not self._subscribers:
                    self._condition.notify()

    def _run_thread(self) -> None:
        polled_at = float("-inf")
        last_poll_secs = 0.0
        min_delay_secs = 0.0
        while poll_arguments := self._wait_for_next_poll(polled_at, min_delay_secs):
            subscribers, only_new_subscribers = poll_arguments
            start = time.monotonic()
            try:
                self.poll(subscribers, only_new_subscribers)
            except Exception as error:
                for subscriber in subscribers:
                    subscriber.error = error
                    subscriber.wake()
            if not only_new_subscribers:
                polled_at = time.monotonic()
                # Sleep at least as long as a poll takes. Use the faster of the last two, so that
                # one slow poll, such as the first of a large directory, is ignored.
                min_delay_secs = min(polled_at - start, last_poll_secs)
                last_poll_secs = polled_at - start

    def _wait_for_next_poll(
        self, polled_at: float, min_delay_secs: float
    ) -> tuple[list[S], bool] | None:
        """Wait for the next poll and return its arguments, or None if the thread should exit."""
        with self._condition:
            while subscribers := list(self._subscribers):
                new_subscribers = self._new_subscribers
                self._new_subscribers = []
                interval = max(
                    min_delay_secs, min(subscriber.interval_secs for subscriber in subscribers)
                )
                wait_secs = polled_at + interval - time.monotonic()
                if wait_secs <= 0:
                    return subscribers, False
                if new_subscribers:
                    return new_subscribers, True
                self._condition.wait(min(wait_secs, threading.TIMEOUT_MAX))
            self._is_running = False
            self._new_subscribers.clear()
            self.clear_cache()
            return None
