"""Render an entry's optional keys as a TypedDict, so that type checkers detect typos."""

from typing import Any

_PYTHON_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
}

HEAD = '''\
# Generated from schemas/ by `make`. Do not edit.

from typing import Any, Literal, TypedDict

from . import context_schema


class EntryKeywords(TypedDict, total=False):
    """The further keys of a `RegionEntrySnapshot` that the `add_*` methods take."""

'''


def _format_type(node: dict[str, Any], definitions: dict[str, Any]) -> str:
    name = node.get("$ref", "").rpartition("/")[2]
    if values := definitions.get(name, {}).get("enum"):
        return f"context_schema.{name} | Literal{values}"
    json_types = node.get("type")
    if not isinstance(json_types, list):
        json_types = [json_types]
    return " | ".join(_PYTHON_TYPES.get(json_type, "Any") for json_type in json_types)


def render_keywords(schema: dict[str, Any]) -> str:
    entry = schema["$defs"]["RegionEntrySnapshot"]
    return HEAD + "".join(
        f"    {key}: {_format_type(node, schema['$defs'])}\n"
        for key, node in entry["properties"].items()
        if key not in (*entry["required"], "kind")
    )
