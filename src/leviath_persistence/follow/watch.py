"""Watching all runs of a store."""

import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from typing import Literal, NamedTuple

from leviath_persistence.follow.poller import Poller, Subscriber
from leviath_persistence.models.generated import RunMeta
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.disk.runs_directory import get_directory_id
from leviath_persistence.store.run_store import RunStore, require_directory_store
from leviath_persistence.store_base.problems import get_unreadable_run_ids

_CHANGES_BETWEEN_YIELDS = 100
"""Yield to the event loop after this many changes, even if the consumer never awaits."""

Runs = dict[str, RunMeta]


class _Difference(NamedTuple):
    """A run's meta before and after a poll. None means that the run did not exist."""

    before: RunMeta | None
    after: RunMeta | None


class RunChange(NamedTuple):
    """A change to a run. For a removed run, `meta` is its last observed meta."""

    kind: Literal["appeared", "changed", "removed"]
    run_id: str
    meta: RunMeta


class _Watcher(Subscriber):
    """Buffers at most one difference for each run, however slow its consumer is."""

    def __init__(self, interval_secs: float) -> None:
        super().__init__(interval_secs)
        self.has_started = False
        self._runs_at_start: Runs = {}
        self._pending_differences: OrderedDict[str, _Difference] = OrderedDict()
        self._lock = threading.Lock()

    def set_initial_runs(self, runs: Runs) -> None:
        with self._lock:
            self._runs_at_start = runs
            self.has_started = True
        self.wake()

    def record_differences(self, differences: dict[str, _Difference]) -> None:
        with self._lock:
            for name, (before, after) in differences.items():
                last_seen = (
                    self._pending_differences[name].before
                    if name in self._pending_differences
                    else before
                )
                self._pending_differences[name] = _Difference(last_seen, after)
                if last_seen is None and after is None:  # The run was created and deleted.
                    del self._pending_differences[name]
        self.wake()

    def drain_changes(self) -> Iterator[RunChange]:
        """Yield the buffered changes, releasing the lock so that polling can continue."""
        with self._lock:
            runs_at_start = self._runs_at_start
            self._runs_at_start = {}
        for name, meta in reversed(runs_at_start.items()):
            yield RunChange("appeared", name, meta)

        while True:
            with self._lock:
                if not self._pending_differences:
                    return
                name, (before, after) = self._pending_differences.popitem(last=False)
            if after is not None:
                yield RunChange("appeared" if before is None else "changed", name, after)
            elif before is not None:
                yield RunChange("removed", name, before)


class _ListingPoller(Poller[_Watcher]):
    _runs: Runs | None = None
    _root_identity: tuple[int, int] | None = None

    def poll(self, subscribers: list[_Watcher], only_new_subscribers: bool) -> None:
        if self._runs is None or not only_new_subscribers:
            before = self._runs or {}
            self._runs = self._scan_runs(before)
            started = [watcher for watcher in subscribers if watcher.has_started]
            differences = _compute_differences(before, self._runs) if started else {}
            if differences:
                for watcher in started:
                    watcher.record_differences(differences)
        for watcher in subscribers:
            if not watcher.has_started:
                watcher.set_initial_runs(self._runs)

    def _scan_runs(self, before: Runs) -> Runs:
        runs, problems = self.store.scan()
        try:
            identity = get_directory_id(Directory(str(self.store.root)))
        except FileNotFoundError:
            return before
        if not runs and identity != self._root_identity:
            return before  # An unmounted volume leaves no root or an empty mount point.
        self._root_identity = identity
        unreadable = get_unreadable_run_ids(problems, self.store.root)
        runs.update((name, before[name]) for name in unreadable if name in before)
        return runs

    def clear_cache(self) -> None:
        self._runs = None


def _compute_differences(before: Runs, after: Runs) -> dict[str, _Difference]:
    differences = {}
    for name, meta in reversed(after.items()):
        old = before.get(name)
        if old is not meta and old != meta:  # A scan reuses the object of an unchanged file.
            differences[name] = _Difference(old, meta)
    for name in sorted(before.keys() - after.keys()):
        differences[name] = _Difference(before[name], None)
    return differences


async def watch_runs(store: RunStore, *, interval_secs: float = 0.5) -> AsyncIterator[RunChange]:
    """Yield each existing run as "appeared", and then every change to a `meta.json`, indefinitely.

    Unconsumed changes to one run are coalesced. A run is not reported as "removed" if it becomes
    unreadable, or while the runs directory is missing. `interval_secs` is the poll interval.
    """
    import asyncio

    require_directory_store(store, "watch_runs")
    watcher = _Watcher(interval_secs)
    with _ListingPoller.get_instance(store).subscribe(watcher):
        while True:
            await watcher.wait_until_woken()
            for count, change in enumerate(watcher.drain_changes(), 1):
                yield change
                if count % _CHANGES_BETWEEN_YIELDS == 0:
                    await asyncio.sleep(0)
