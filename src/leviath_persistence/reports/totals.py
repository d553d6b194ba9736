"""Totals over many runs, and their arrangement as a tree."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from leviath_persistence.core.run_state import get_agent_status, get_priced_usd
from leviath_persistence.core.status import AgentStatus
from leviath_persistence.models.generated import RunMeta


@dataclass(frozen=True, slots=True)
class RunTotals:
    """Totals over many runs. `priced_usd` is the full cost only if `unknown_costs` is 0."""

    runs: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    priced_usd: float
    unknown_costs: int
    empty: int
    failed: int
    """The number of runs with status `error`, excluding interrupted runs."""


def total_runs(runs: Iterable[RunMeta]) -> RunTotals:
    """Return the totals of `runs`. A run with an unknown cost contributes its priced calls."""
    runs = list(runs)
    return RunTotals(
        runs=len(runs),
        prompt_tokens=sum(run.prompt_tokens for run in runs),
        completion_tokens=sum(run.completion_tokens for run in runs),
        cached_tokens=sum(run.cached_tokens for run in runs),
        cache_write_tokens=sum(run.cache_write_tokens for run in runs),
        priced_usd=sum(map(get_priced_usd, runs), 0.0),
        unknown_costs=sum(run.cost_usd is None for run in runs),
        empty=sum(run.flags.empty_output for run in runs),
        failed=sum(get_agent_status(run) is AgentStatus.ERROR for run in runs),
    )


class TreeRow(NamedTuple):
    """A run, and its number of ancestors among the input runs."""

    depth: int
    meta: RunMeta


def run_tree(runs: Iterable[RunMeta]) -> list[TreeRow]:
    """Return `runs` in depth-first order, with siblings in input order.

    A run whose parent is not in `runs` is a root, and so is one member of each cycle.
    """
    runs = list(runs)
    indexes_by_run_id = {run.run_id: index for index, run in enumerate(runs)}
    parents = [indexes_by_run_id.get(run.parent_run_id or "") for run in runs]
    _break_cycles(parents)

    # Build the child lists in reverse, because the stack pops its last item first.
    children: defaultdict[int | None, list[int]] = defaultdict(list)
    for index in reversed(range(len(runs))):
        children[parents[index]].append(index)
    rows = []
    stack = [(0, root) for root in children[None]]
    while stack:
        depth, index = stack.pop()
        rows.append(TreeRow(depth, runs[index]))
        stack += [(depth + 1, child) for child in children.get(index, ())]
    return rows


def _break_cycles(parents: list[int | None]) -> None:
    """Follow each run's parent links, and remove the link that closes a cycle."""
    reached_from: dict[int, int] = {}
    for start in range(len(parents)):
        index: int | None = start
        while index is not None and index not in reached_from:
            reached_from[index] = start
            index = parents[index]
        if index is not None and reached_from[index] == start:
            parents[index] = None
