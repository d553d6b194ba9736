"""Selection and deletion of old runs. A tree of related runs is deleted only as a unit."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from leviath_persistence.commit.loading import read_snapshot
from leviath_persistence.commit.views import ALL_PARTS
from leviath_persistence.core.run_state import has_stopped
from leviath_persistence.errors import PersistenceError, RunNotFound, RunTakenOver
from leviath_persistence.models.generated import RunMeta
from leviath_persistence.store.deletion.deleting import (
    clear_orphaned_files,
    delete_run,
    finish_deletion,
    is_live_in_leviath,
    remove_if_empty,
)
from leviath_persistence.store.deletion.orphans import inspect_contents
from leviath_persistence.store.disk.names import DELETION_MARKER
from leviath_persistence.store.disk.run_lock import is_held
from leviath_persistence.store.reading.loading import open_existing_run
from leviath_persistence.store.run_store import RunStore
from leviath_persistence.store_base.ids import is_run_id
from leviath_persistence.store_base.problems import Problem, get_unreadable_run_ids


class SkipReason(Enum):
    """The reason why a selected run is not deleted."""

    NOT_STOPPED = "not stopped"
    HELD = "held"
    RELATIVE = "with a relative that stays"


class Tree(NamedTuple):
    runs: list[RunMeta]
    """The runs to delete, children first: either the entire tree or none of it."""
    skip_reasons: list[SkipReason]
    """If the tree is retained, one reason for each selected run in it."""


class OrphanedDirectory(NamedTuple):
    """A directory with blobs or logs, but no run."""

    name: str
    changed_at: int


class Pruner:
    """Prunes a store. `is_selected` applies the age limit and the filters to a run."""

    def __init__(self, store: RunStore, is_selected: Callable[[RunMeta], bool]) -> None:
        self._store = store
        self._root = store.directory
        self._is_selected = is_selected
        self._scan_runs()
        self._rescan_at = 0.0  # The first deletion always rescans.

    def _scan_runs(self) -> None:
        start = time.monotonic()
        self._runs, self.problems = self._store.scan()
        self._unreadable = get_unreadable_run_ids(self.problems, self._store.root)
        self._related_runs = defaultdict[str, set[str]](set)
        for name, meta in self._runs.items():
            for other in filter(None, (meta.parent_run_id, *meta.children)):
                self._related_runs[name].add(other)
                self._related_runs[other].add(name)
        # Limit rescans to half of the total time: in a large directory they would dominate.
        end = time.monotonic()
        self._rescan_at = end + (end - start)

    def _find_tree_run_ids(self, name: str) -> set[str]:
        linked: set[str] = set()
        frontier = {name}
        while frontier:
            linked |= frontier
            frontier = {
                other for run_id in frontier for other in self._related_runs[run_id]
            } - linked
        return {run_id for run_id in linked if run_id in self._runs or run_id in self._unreadable}

    def iterate_trees(self) -> Iterator[Tree | Problem]:
        """Yield each tree with a selected run, oldest first, or a `Problem` if it is unreadable."""
        seen: set[str] = set()
        for name in list(reversed(self._runs)):
            if name in seen:
                continue
            names = self._find_tree_run_ids(name)
            seen |= names
            try:
                tree = self._evaluate_tree(names)
            except PersistenceError as error:
                yield Problem(self._store.root / name, error)
                continue
            if tree.runs or tree.skip_reasons:
                yield tree

    def _evaluate_tree(self, names: set[str]) -> Tree:
        listed = [self._runs[name] for name in names if name in self._runs]
        selected_runs = [run for run in listed if self._is_selected(run)]
        skip_reasons = [self._find_skip_reason(run) for run in selected_runs]
        if len(selected_runs) < len(names) or any(skip_reasons):
            return Tree([], [skip_reason or SkipReason.RELATIVE for skip_reason in skip_reasons])
        selected_runs.sort(key=lambda run: (run.depth, run.started_at, run.run_id), reverse=True)
        return Tree(selected_runs, [])

    def _find_skip_reason(self, listed: RunMeta) -> SkipReason | None:
        if not has_stopped(listed):  # This avoids loading a run that is in use.
            return SkipReason.NOT_STOPPED
        with open_existing_run(
            self._root, listed.run_id, *ALL_PARTS, wait_until_written=True
        ) as run:
            read_snapshot(run)  # Raises for a corrupt run, which is retained for inspection.
            if not has_stopped(run.meta) or (
                run.stored_state.is_owned_by_leviath and is_live_in_leviath(run.meta)
            ):
                return SkipReason.NOT_STOPPED
            return SkipReason.HELD if is_held(run.directory) else None

    def remove(self, runs: list[RunMeta]) -> Iterator[RunMeta]:
        """Verify that the tree of `runs` is unchanged, then delete and yield each run."""
        if time.monotonic() >= self._rescan_at:
            self._scan_runs()
        is_same_tree = self._find_tree_run_ids(runs[0].run_id) == {run.run_id for run in runs}
        if not (is_same_tree and all(map(self._is_unchanged_and_not_held, runs))):
            raise RunTakenOver(
                f"the run tree of {runs[-1].run_id!r} has changed since it was selected for "
                "deletion"
            )
        for run in runs:
            delete_run(self._root, run.run_id, expected_meta=run)
            yield run

    def _is_unchanged_and_not_held(self, listed: RunMeta) -> bool:
        with open_existing_run(self._root, listed.run_id) as run:
            return run.meta == listed and not is_held(run.directory)

    def find_orphans(self, max_modified_time: int) -> Iterator[OrphanedDirectory]:
        """Yield the orphaned directories with no file newer than `max_modified_time`."""
        names = os.listdir(self._store.root) if self._store.root.is_dir() else []
        for name in sorted(filter(is_run_id, set(names) - self._runs.keys())):
            with suppress(PersistenceError), self._root.enter_run_directory(name) as directory:
                contents = inspect_contents(directory)
                has_only_own_files = contents.has_own_files and not contents.foreign_paths
                if has_only_own_files and contents.changed_at <= max_modified_time:
                    if not is_held(directory):
                        yield OrphanedDirectory(name, int(contents.changed_at))

    def remove_orphan(self, orphan: OrphanedDirectory, max_modified_time: int) -> bool:
        """Delete `orphan`, or return False if it has been used since it was selected."""
        with suppress(RunNotFound), self._root.enter_run_directory(orphan.name) as directory:
            is_cleared = self._root.run_with_lock(
                directory,
                lambda: (
                    not is_held(directory) and clear_orphaned_files(directory, max_modified_time)
                ),
            )
            if is_cleared:
                remove_if_empty(directory)
            return is_cleared
        return True

    def finish_deletions(self) -> Iterator[PersistenceError]:
        """Complete all interrupted deletions, and yield the errors."""
        for marker in self._store.root.glob(f"*/{DELETION_MARKER}"):
            try:
                self._finish_deletion(marker.parent.name)
            except RunNotFound:
                continue
            except PersistenceError as error:
                yield error

    def _finish_deletion(self, name: str) -> None:
        with self._root.enter_run_directory(name, even_if_deleted=True) as directory:
            self._root.run_with_lock(directory, lambda: finish_deletion(directory))
            remove_if_empty(directory)
