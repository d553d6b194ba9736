"""Change detection for agents.

An agent's *fingerprint* lists the value of every field of every component. It references the
agent's own lists and models, so most comparisons succeed quickly by identity.
"""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from operator import attrgetter, is_not
from types import NoneType
from typing import Any

from pydantic import BaseModel

from leviath_persistence.core.agent import Agent
from leviath_persistence.core.mapping.agent import restore_agent
from leviath_persistence.core.snapshot import Snapshot
from leviath_persistence.models.base import copy_without_validation

Fingerprint = list[Any]


_get_components = attrgetter(*[field.name for field in fields(Agent)])


def compute_fingerprint(agent: Agent) -> Fingerprint:
    # The event count detects a repeated message, which may leave the window equal.
    values: Fingerprint = [agent.metadata.unsaved.count]
    for component in (*_get_components(agent), *agent.window.regions):
        component_class: type = type(component)
        values += _get_field_reader(component_class)(component)
    return values


@cache
def _get_field_reader(component_class: type[Any]) -> Callable[[object], tuple[Any, ...]]:
    """Return a getter for all fields. It is cached, because a dispatcher calls it on every tick."""
    if component_class is NoneType:
        return lambda _component: (None,)
    if BaseModel in component_class.__mro__:
        return lambda component: (vars(component),)
    return attrgetter(*[field.name for field in fields(component_class) if field.compare])


def copy_fingerprint(agent: Agent) -> Fingerprint:
    """Return a fingerprint with shallow copies of the lists and dicts, which the host mutates."""
    values = compute_fingerprint(agent)
    return [value.copy() if isinstance(value, (list, dict)) else value for value in values]


def has_any_change(agent: Agent, old_fingerprint: Fingerprint) -> bool:
    """Unlike `!=`, detect the replacement of an entry by an equal one, such as true for 1."""
    current_fingerprint = compute_fingerprint(agent)
    if current_fingerprint != old_fingerprint:
        return True
    for value, old_value in zip(current_fingerprint, old_fingerprint, strict=True):
        if isinstance(value, list) and any(map(is_not, value, old_value)):
            return True
    return False


def is_unchanged_since_restore(agent: Agent) -> bool:
    """Return whether `agent` is unmodified since `restore_agent` created it."""
    metadata = agent.metadata
    if metadata.origin is None or metadata.writer.latest.snapshot_ids:
        return False
    meta = metadata.origin
    answer = agent.final_output
    if answer is not None:
        meta = copy_without_validation(meta, final_output=answer.origin)
    text = answer.content if answer else None
    loaded = Snapshot(meta, metadata.unsaved.context, agent.ledger.records, text)
    return compute_fingerprint(agent) == compute_fingerprint(restore_agent(loaded))
