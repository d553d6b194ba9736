"""Transfer of a run to Leviath.

Leviath rebuilds an agent from its blueprint, and then applies the stored files: regions by name,
and the stage by index. It silently drops or misapplies any mismatch, so this module checks for one.
"""

import os
import time
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pathlib import Path

from leviath_persistence.core.agent import PINNED_TOKENS, TASK, Agent
from leviath_persistence.core.ledger import StageLedger
from leviath_persistence.core.mapping.agent import snapshot_agent
from leviath_persistence.core.text import create_entry, entry_text
from leviath_persistence.core.window import Region
from leviath_persistence.errors import InvalidArgument, PersistenceError
from leviath_persistence.host.blueprint import INSTRUCTIONS, Blueprint
from leviath_persistence.models.generated import Text
from leviath_persistence.store.logs import renumber_logs
from leviath_persistence.store.run_store import RunStore, require_directory_store


def hand_off(store: RunStore, agent: Agent, blueprint_path: str | os.PathLike[str]) -> None:
    """Pause `agent` and save it, so that `lev resume` continues it in its current stage.

    `blueprint_path` is an `agent.leviath` file or its directory. Raises `InvalidDocument` for an
    invalid blueprint. Raises `InvalidArgument` if a tool call has no result, or if Leviath would
    lose a stage or entries or apply another stage's settings. After any error, the agent is
    unchanged.
    """
    require_directory_store(store, "hand_off")
    path = Path(blueprint_path).expanduser().absolute()
    blueprint = Blueprint(path / "agent.leviath" if path.is_dir() else path)
    _check_agent(agent, blueprint)
    regions = _align_regions(agent, blueprint)
    old_stage_names = [record.name for record in agent.ledger.records]
    now = int(time.time())

    # Save a working copy first, and modify the agent only if that succeeds.
    changed_components = "metadata", "state", "window", "ledger", "clock"
    working_copy = replace(
        agent, **{name: copy(getattr(agent, name)) for name in changed_components}
    )
    _align_agent(working_copy, blueprint, regions, now)
    snapshot = snapshot_agent(working_copy, now)
    # A save that raises may still have committed, so the next snapshot must descend from it.
    agent.metadata.writer = working_copy.metadata.writer
    agent.metadata.unsaved = working_copy.metadata.unsaved
    store.save(snapshot)
    _align_agent(agent, blueprint, regions, now)

    new_index = {old: agent.ledger.index_of(name) for old, name in enumerate(old_stage_names)}
    with suppress(PersistenceError):  # The hand-off is committed, even if moving the logs fails.
        store.saver.write_auxiliary_files(
            agent.metadata.run_id, lambda directory: renumber_logs(directory, new_index)
        )


def _check_agent(agent: Agent, blueprint: Blueprint) -> None:
    pending = [call.id for call in agent.pending_tool_calls()]
    if pending:
        raise InvalidArgument(
            f"the tool calls {pending} have no result. Leviath would hide them from the "
            "model, which might repeat them; add a result for each first"
        )
    stage_names = [record.name for record in agent.ledger.records]
    required_stages = dict.fromkeys([*stage_names, agent.state.current_stage])
    missing_stages = [name for name in required_stages if name not in blueprint.stages]
    if missing_stages:
        raise InvalidArgument(
            f"Leviath would drop the stages {missing_stages}: "
            f"the blueprint has {list(blueprint.stages)}"
        )
    if len(set(stage_names)) < len(stage_names):
        raise InvalidArgument(
            f"the agent has duplicate stage names, {stage_names}; Leviath needs unique ones"
        )
    if not os.path.isdir(agent.metadata.workdir):
        raise InvalidArgument(f"the workdir {agent.metadata.workdir!r} is not a directory")
    blueprint.check_stage_settings(agent.state.current_stage)


def _align_regions(agent: Agent, blueprint: Blueprint) -> list[Region]:
    regions = agent.window.copy().regions
    _insert_task(regions, agent.metadata.task, blueprint)
    prompt = blueprint.stages[agent.state.current_stage].get("system_prompt")
    instructions = _get_or_create_region(regions, INSTRUCTIONS)
    instructions.entries = (
        [create_entry(f"[Stage instructions: {prompt}]", Text())] if prompt else []
    )
    for region in regions:
        if region.entries:
            blueprint.check_region_capacity(region)
    return regions


def _insert_task(regions: list[Region], task: str, blueprint: Blueprint) -> None:
    if not blueprint.task_regions:
        raise InvalidArgument(
            "the blueprint has no pinned region for the task; expected at least one"
        )
    target_regions = [_get_or_create_region(regions, name) for name in blueprint.task_regions]
    for region in regions:
        if region.name != TASK or TASK in blueprint.task_regions:
            continue
        if TASK in blueprint.regions:  # The blueprint uses this region for something else.
            region.entries = [entry for entry in region.entries if entry_text(entry) != task]
        else:
            target_regions[0].entries += region.entries
            region.entries = []
    for target_region in target_regions:
        if task and all(entry_text(entry) != task for entry in target_region.entries):
            target_region.entries.insert(0, create_entry(task, Text()))


def _get_or_create_region(regions: list[Region], name: str) -> Region:
    """Return the region called `name`, adding a pinned one if it is missing."""
    for region in regions:
        if region.name == name:
            return region
    regions.append(Region(name, "pinned", PINNED_TOKENS))
    return regions[-1]


def _align_agent(agent: Agent, blueprint: Blueprint, regions: list[Region], now_secs: int) -> None:
    agent.window.regions = regions
    records_by_name = {record.name: record for record in agent.ledger.records}
    agent.ledger.records = [
        records_by_name.get(new.name, new).model_copy(update={"index": new.index})
        for new in StageLedger(blueprint.stages).records
    ]
    agent.ledger.current_index = agent.ledger.index_of(agent.state.current_stage)
    agent.ledger.missing_records = 0
    metadata = agent.metadata
    metadata.agent_path = str(blueprint.path)
    metadata.workdir = os.path.abspath(metadata.workdir)
    metadata.blueprint_digest = None
    # Suppress the status event, which would remain even if the save failed.
    agent.clock.progress = None
    agent.pause(now_secs)
