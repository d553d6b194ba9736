"""No representation of a public object shows a webhook's secret or the token in its URL."""

import asyncio
import dataclasses
import json
import pprint
from contextlib import suppress

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json
from rich.pretty import pretty_repr

import leviath_persistence as lp
from support import NOW, SECRET, create_agent, load_agent, save_agent

TOKEN = "t0k3n"


def get_attributes(value):
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if not type(value).__module__.startswith("leviath_persistence"):
        return {}
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    actual = {name: getattr(value, name, None) for name in slots if name[:2] != "__"}
    return actual | getattr(value, "__dict__", {})


def find_reachable_objects(value, seen):
    if id(value) not in seen:
        seen[id(value)] = value
        for inner in list(get_attributes(value).values()):
            find_reachable_objects(inner, seen)
    return seen.values()


def iterate_representations(value):
    yield from (repr(value), pprint.pformat(value), pretty_repr(value), repr(get_attributes(value)))
    if not isinstance(value, str):  # Only the attribute itself exposes the full URL.
        yield from (str(value), f"{value}")
    if isinstance(value, BaseModel):
        yield from (repr(value.model_dump()), value.model_dump_json(serialize_as_any=True))
        yield from (json.dumps(value.model_dump(), default=str), to_json(value).decode())
    elif dataclasses.is_dataclass(value):
        with suppress(TypeError):  # The value contains an object that cannot be copied.
            yield from (repr(dataclasses.asdict(value)), repr(dataclasses.astuple(value)))
    if isinstance(value, (lp.Snapshot, lp.RunListing)):
        yield json.dumps(dataclasses.asdict(value), default=str)
    if isinstance(value, lp.Snapshot):
        yield TypeAdapter(lp.Snapshot).dump_json(value).decode()


def test_no_representation_of_reachable_object_contains_secret(store):
    agent = create_agent(
        callback_secret=SECRET, callback_url=f"https://hooks.example/T0/{TOKEN}?k={TOKEN}"
    )
    first = save_agent(store, agent)
    recovery, loaded = lp.restore_unfinished(store), store.load("run")
    agent.finish("done", NOW)
    save_agent(store, agent)
    result = asyncio.run(lp.wait_for_run(store, "run", timeout_secs=60))
    journal, listing = store.load_journal("run"), store.list_runs()
    public = [agent, first, recovery, loaded, result, load_agent(store), store, journal, listing]
    public += [*journal.points(), store.scan(), lp.run_tree(listing.runs)]
    values = list(find_reachable_objects(public, {}))
    assert SECRET in values and len(values) > 300
    leaks = [
        text
        for v in values
        for text in iterate_representations(v)
        if SECRET in text or TOKEN in text
    ]
    assert not leaks
    assert SECRET.encode() in (written := lp.dump_meta(first.meta)) and TOKEN.encode() in written
