"""Comparison of this package's output with a recorded release's.

The schemas may describe a later release than a fixture. Both sides therefore drop the keys that
were added or deprecated since, and use the current name of a renamed key. Everything else must be
byte-identical.
"""

import json
from functools import cache
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import to_json

import leviath_persistence as lp

FIXTURES = Path(__file__).parent / "fixtures"
LOAD = {"meta": lp.load_meta, "context": lp.load_context, "stages": lp.load_stages}
DUMP = {"meta": lp.dump_meta, "context": lp.dump_context, "stages": lp.dump_stages}

VECTORS_RELEASE = "0.6.4"
"""The release that computed the vectors, and whose format `fixtures/written` has."""


def parse_version(release):
    return tuple(map(int, release.split(".")))


def iterate_models(value):
    if isinstance(value, BaseModel):
        yield value
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        for item in value:
            yield from iterate_models(item)


@cache
def get_known_fields(release):
    """Return each model and field that occurs in a recording of that release or an earlier one."""
    directories = [FIXTURES / "vectors/full"]
    for run in FIXTURES.glob("runs/*/*"):
        if parse_version(run.parent.name) <= parse_version(release):
            directories.append(run)
    files = [directory / f"{kind}.json" for directory in directories for kind in LOAD]
    documents = tuple(LOAD[file.stem](file.read_bytes()) for file in files if file.exists())
    return {
        (type(model), key) for model in iterate_models(documents) for key in model.model_fields_set
    }


def _normalize_value(value, model, known_fields):
    """A later key that does not have its default is retained, and so fails the comparison."""
    if isinstance(model, tuple):
        return [_normalize_value(*pair, known_fields) for pair in zip(value, model, strict=True)]
    if not isinstance(model, BaseModel):
        return value
    fields = type(model).model_fields
    names_by_key = {field.alias or name: name for name, field in fields.items()}
    for name, aliases in model.__aliases__.items():
        names_by_key |= dict.fromkeys(aliases, name)
    normalized = {}
    for key, item in value.items():
        name = names_by_key.get(key)
        if name is None:
            normalized[key] = item
            continue
        field = fields[name]
        is_later = (type(model), name) not in known_fields and not field.is_required()
        if not (field.deprecated or (is_later and to_json(item) == to_json(field.default))):
            normalized[field.alias or name] = _normalize_value(
                item, vars(model)[name], known_fields
            )
    return normalized


def normalize_document(kind, value, release=VECTORS_RELEASE):
    """Return parsed JSON, from a fixture or from the library, in the form that tests compare."""
    return _normalize_value(value, LOAD[kind](value), get_known_fields(release))


def normalize_file(release, kind, data):
    """Like `normalize_document`, for the bytes of a file."""
    value = json.loads(data)
    indent = None if kind == "context" else 2
    # Otherwise re-serializing could hide a difference.
    assert to_json(value, indent=indent) == data
    return to_json(normalize_document(kind, value, release), indent=indent)


def dump_normalized(release, kind, model):
    return normalize_file(release, kind, DUMP[kind](model))
