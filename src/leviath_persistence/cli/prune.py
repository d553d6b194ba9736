"""The `prune` command: listing and deletion of old runs."""

from collections import Counter
from typing import Any

from leviath_persistence.cli import options, output
from leviath_persistence.errors import PersistenceError, RunNotFound
from leviath_persistence.models.generated import RunMeta
from leviath_persistence.reports.times import format_utc
from leviath_persistence.store.deletion.pruning import Pruner, SkipReason, Tree
from leviath_persistence.store.deletion.tombstones import remove_expired_tombstones
from leviath_persistence.store.run_store import RunStore
from leviath_persistence.store_base.problems import Problem


class _Report:
    """Prints and counts the results of pruning."""

    def __init__(self, should_remove: bool, as_json: bool) -> None:
        self._should_remove = should_remove
        self._as_json = as_json
        self._verb = "removed" if should_remove else "would remove"
        self._run_count = 0
        self._orphan_count = 0
        self.skip_reasons = Counter[SkipReason]()
        self.has_failures = False

    def add_run(self, run: RunMeta) -> None:
        self._run_count += 1
        self._print_row(run.run_id, run.status, run.updated_at)

    def add_orphan(self, name: str, changed_at: int) -> None:
        self._orphan_count += 1
        self._print_row(name, None, changed_at)

    def add_failure(self, error: PersistenceError) -> None:
        output.print_warning(error)
        if not isinstance(error, RunNotFound):  # A run that is already deleted is not a failure.
            self.has_failures = True

    def _print_row(self, name: str, status: str | None, at: int) -> None:
        if self._as_json:
            row = {
                "run_id": name,
                "status": status,
                "stopped_at": at,
                "removed": self._should_remove,
            }
            output.print_json(row)
        else:
            print(f"{self._verb} {name} ({status or 'no run'}, {format_utc(at)})")

    def print_summary(self) -> None:
        if not self._as_json:
            summary = f"{self._verb} {output.pluralize_noun(self._run_count, 'run')}"
            if self._orphan_count:
                summary += (
                    f" and {output.pluralize_noun(self._orphan_count, 'folder')} without a run"
                )
            if (self._run_count or self._orphan_count) and not self._should_remove:
                summary += "; add --yes to do it"
            print(summary)
        if self.skip_reasons:
            counts = [
                f"{count} {skip_reason.value}" for skip_reason, count in self.skip_reasons.items()
            ]
            total = output.pluralize_noun(self.skip_reasons.total(), "matching run")
            skipped_summary = f"left {total}: {', '.join(counts)}"
            if self._as_json:
                output.print_warning(skipped_summary)
            else:
                print(skipped_summary)


def prune(
    store: RunStore, max_stop_time: int, filters: dict[str, Any], should_remove: bool, as_json: bool
) -> bool:
    """Prune the store, and return whether there were no failures."""
    matches_filters = options.build_predicate(**filters)

    def is_selected(run: RunMeta) -> bool:
        return run.updated_at <= max_stop_time and matches_filters(run)

    pruner = Pruner(store, is_selected)
    report = _Report(should_remove, as_json)
    # An orphaned directory has no labels or status, so it cannot match a filter.
    should_remove_orphans = all(value in (None, {}) for value in filters.values())
    orphans = list(pruner.find_orphans(max_stop_time)) if should_remove_orphans else []
    orphan_names = {orphan.name for orphan in orphans}
    for problem in pruner.problems:
        if problem.path.name not in orphan_names:
            output.print_warning(problem)
    if should_remove:
        for error in pruner.finish_deletions():
            report.add_failure(error)
        remove_expired_tombstones(store.directory)

    for tree in pruner.iterate_trees():
        if isinstance(tree, Problem):
            output.print_warning(f"skipping {tree.path.name} and its related runs: {tree.cause}")
        else:
            _prune_tree(pruner, tree, should_remove, report)
    for orphan in orphans:
        try:
            if not should_remove or pruner.remove_orphan(orphan, max_stop_time):
                report.add_orphan(*orphan)
        except PersistenceError as error:
            report.add_failure(error)
    report.print_summary()
    return not report.has_failures


def _prune_tree(pruner: Pruner, tree: Tree, should_remove: bool, report: _Report) -> None:
    report.skip_reasons.update(tree.skip_reasons)
    try:
        for run in pruner.remove(tree.runs) if should_remove and tree.runs else tree.runs:
            report.add_run(run)
    except PersistenceError as error:
        report.add_failure(error)
