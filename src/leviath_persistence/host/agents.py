"""Creation of agents, and their recovery after a restart."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypedDict, Unpack

from leviath_persistence.commit.views import ALL_PARTS
from leviath_persistence.core.agent import PINNED_TOKENS, SYSTEM, Agent
from leviath_persistence.core.components import RunMetadata, TreePosition
from leviath_persistence.core.mapping.agent import restore_agent
from leviath_persistence.core.process import resolve_timestamp
from leviath_persistence.core.run_state import has_stopped
from leviath_persistence.core.status import STOPPED_STATUSES
from leviath_persistence.core.text import create_entry
from leviath_persistence.core.window import ContextWindow, Region
from leviath_persistence.errors import PersistenceError, RunNotFound, translate_os_errors
from leviath_persistence.models.generated import OutputSpec, ReadPathGrantCounts, Text
from leviath_persistence.models.secret import Secret
from leviath_persistence.store.disk.run_claims import find_claimed_hashes
from leviath_persistence.store.disk.run_lock import is_held
from leviath_persistence.store.reading.loading import open_existing_run
from leviath_persistence.store.run_store import RunStore, require_directory_store
from leviath_persistence.store.saving.repair import repair_views
from leviath_persistence.store_base.ids import check_run_id, hash_name, new_run_id
from leviath_persistence.store_base.problems import Problem


class MetadataKeywords(TypedDict, total=False):
    """The `RunMetadata` fields that `start_agent` accepts as keywords."""

    agent_path: str
    labels: dict[str, str]
    unattended: bool
    model: str | None
    model_override: str | None
    title: str | None
    title_error: str | None
    parent_run_id: str | None
    callback_url: str | None
    callback_secret: Secret | str | None
    yolo_profile: str | None
    read_paths: ReadPathGrantCounts | None
    output_request: OutputSpec | None
    blueprint_digest: str | None


def start_agent(
    name: str,
    task: str,
    stages: Sequence[str],
    *,
    now_secs: int | None = None,
    run_id: str | None = None,
    workdir: str | None = None,
    window: ContextWindow | None = None,
    parent: Agent | None = None,
    system: str | None = None,
    **metadata: Unpack[MetadataKeywords],
) -> Agent:
    """Create an agent like `Agent.start`, with defaults for the id, time and working directory.

    `system` is the system prompt, which is added to the pinned region `system`. `parent` links the
    two runs in both directions, and supplies the default labels. Other keywords go to
    `RunMetadata`. Raises `InvalidRunId` for an invalid `run_id`, and `InvalidArgument` if `stages`
    is empty.
    """
    now_secs = resolve_timestamp(now_secs)
    run_id = new_run_id(name, now_secs) if run_id is None else run_id
    check_run_id(run_id)
    workdir = os.getcwd() if workdir is None else workdir
    if parent is not None and "labels" not in metadata:
        labels = dict(parent.metadata.labels)
        labels.pop("forked_from", None)
        metadata["labels"] = labels
    run_metadata = RunMetadata(run_id, name, task, workdir, now_secs, **metadata)
    agent = Agent.start(run_metadata, stages, window)
    if system:
        _add_system_prompt(agent.window, system)
    if parent is not None:
        agent.metadata.parent_run_id = parent.metadata.run_id
        agent.tree = TreePosition(parent.tree.depth + 1, parent.tree.max_child_depth)
        parent.state.children.append(run_id)
    return agent


def _add_system_prompt(window: ContextWindow, prompt: str) -> None:
    entry = create_entry(prompt, Text())
    if all(region.name != SYSTEM for region in window.regions):
        window.regions.insert(0, Region(SYSTEM, "pinned", max(PINNED_TOKENS, entry.tokens)))
    window.region(SYSTEM).entries.append(entry)


class Recovery(NamedTuple):
    """Restored agents, oldest first, and the runs that could not be restored."""

    agents: list[Agent]
    problems: list[Problem]


def restore_unfinished(store: RunStore, *, labels: Mapping[str, str] | None = None) -> Recovery:
    """Restore every run that has not stopped, and that has all of `labels`.

    It skips a run that Leviath owns, that is inside a `hold`, or that a live dispatcher is running.
    Call it again to get the runs of a host that has since exited.
    """
    require_directory_store(store, "restore_unfinished")
    scan = store.scan()
    recovery = Recovery([], scan.problems)
    if not scan.runs:
        return recovery
    # Read claims after the scan, because a dispatcher claims a run before its first save.
    with translate_os_errors(store.root):
        claimed_hashes = find_claimed_hashes(store.directory.open())
    for name, listed_meta in reversed(scan.runs.items()):
        if labels and not labels.items() <= listed_meta.metadata.items():
            continue
        if hash_name(name) in claimed_hashes:
            continue
        try:
            if _is_restorable(store, name):
                agent = restore_agent(store.load(name))
                # It may have stopped since the scan.
                if agent.state.status not in STOPPED_STATUSES:
                    recovery.agents.append(agent)
        except RunNotFound:
            continue  # The run was deleted after the scan.
        except PersistenceError as error:
            recovery.problems.append(Problem(store.root / name, error))
    return recovery


def _is_restorable(store: RunStore, run_id: str) -> bool:
    """Check the journal, because a scan can be one commit behind, and repair stale views."""
    with open_existing_run(store.directory, run_id) as run:
        if run.stored_state.is_owned_by_leviath:
            return False
        is_unfinished = not has_stopped(run.meta)
        if is_unfinished and is_held(run.directory):
            return False
        stale_views = run.stored_state.stale_views
    if is_unfinished:
        with open_existing_run(store.directory, run_id, *ALL_PARTS) as run:
            stale_views = run.stored_state.stale_views
    if stale_views:
        # The run is still restorable, and its next save retries the repair.
        with suppress(OSError):
            store.saver.run_maintenance(run_id, repair_views)
    return is_unfinished
