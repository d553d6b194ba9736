"""Render each model's nesting depth in its document, which limits its free-form values."""

from collections.abc import Iterator
from typing import Any

# The journal is excluded: its records wrap these documents, and Leviath skips too deep a record.
_DOCUMENTS = "meta", "context", "stages", "webhook"

HEAD = '''\
# Generated from schemas/ by `make`. Do not edit.

"""How many lists and objects enclose a model's values, at its deepest place in a document."""

'''


def _iterate_model_depths(
    node: dict[str, Any], parent_depth: int, definitions: dict[str, Any]
) -> Iterator[tuple[str, int]]:
    """Yield the name and depth of each model within `node`, which is at `parent_depth`."""
    if "$ref" in node:
        name = node["$ref"].rpartition("/")[2]
        if definitions[name].get("type") == "object":
            yield name, parent_depth + 1
        yield from _iterate_model_depths(definitions[name], parent_depth, definitions)
    for member in (*node.get("anyOf", ()), *node.get("oneOf", ())):
        yield from _iterate_model_depths(member, parent_depth, definitions)
    properties = node.get("properties", {}).values()
    for child in (*properties, node.get("items"), node.get("additionalProperties")):
        if isinstance(child, dict):
            yield from _iterate_model_depths(child, parent_depth + 1, definitions)


def render_depths(schemas: dict[str, Any]) -> str:
    definitions = {
        name: node for schema in schemas.values() for name, node in schema.get("$defs", {}).items()
    }
    roots = (schemas[f"{document}.schema.json"] for document in _DOCUMENTS)
    model_depths = sorted(
        model_depth for root in roots for model_depth in _iterate_model_depths(root, 0, definitions)
    )
    max_depths = dict(model_depths)  # Sorted, so each model's maximum depth comes last.
    return f"{HEAD}DEPTHS = {max_depths}\n"
