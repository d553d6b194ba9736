"""The combined usage of a run and its descendants."""

from typing import NamedTuple

from leviath_persistence.errors import PersistenceError
from leviath_persistence.models.generated import RunMeta
from leviath_persistence.reports.totals import RunTotals, total_runs
from leviath_persistence.store.run_store import RunStore


class TreeTotals(NamedTuple):
    totals: RunTotals
    missing: list[str]
    """The ids of missing or unreadable descendants. The totals exclude their subtrees."""


def compute_tree_totals(store: RunStore, run: RunMeta) -> TreeTotals:
    """Return the totals of `run` and its descendants, reading only the runs in `children`."""
    runs = [run]
    missing = []
    seen = {run.run_id}
    unread_run_ids = list(run.children)
    while unread_run_ids:
        run_id = unread_run_ids.pop()
        if run_id in seen:
            continue
        seen.add(run_id)
        try:
            child = store.load_meta(run_id)
        except PersistenceError:
            missing.append(run_id)
            continue
        runs.append(child)
        unread_run_ids += child.children
    return TreeTotals(total_runs(runs), sorted(missing))
