"""Helpers for requests and replies as plain lists and dicts."""

from collections.abc import Mapping
from typing import Any, NoReturn

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from leviath_persistence.errors import Fault, InvalidDocument

Json = dict[str, Any]
JsonPath = tuple[str | int, ...]
"""The keys and list indexes that lead to a value."""

_PARSED_COPIES = {"parsed", "parsed_arguments", "parsed_output"}
_FREE_FORM_KEYS = {"input", "arguments", "parameters", "input_schema"}
"""The values of these keys belong to a tool, not to the API, and are never modified."""


def reject_reply(path: JsonPath, cause: str) -> NoReturn:
    raise InvalidDocument("the reply", Fault.at(path, cause))


def get_at_path(data: Any, path: JsonPath) -> Any:
    for segment in path:
        data = data[segment]
    return data


def set_at_path(data: Any, path: JsonPath, value: Any) -> None:
    get_at_path(data, path[:-1])[path[-1]] = value


def make_mutable_copy(value: Any) -> Any:
    """Return a mutable deep copy of the JSON `value`."""
    return from_json(to_json(value))


def to_plain_data(value: Any) -> Any:
    """Convert an SDK object to plain data, with only the keys that the server sent."""
    if isinstance(value, BaseModel):
        aliases = {key: field.alias for key, field in type(value).model_fields.items()}
        set_keys = value.model_fields_set | (value.model_extra or {}).keys()
        return {
            aliases.get(key) or key: to_plain_data(item) for key, item in value if key in set_keys
        }
    if isinstance(value, Mapping):
        return {key: to_plain_data(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_plain_data(item) for item in value]
    return value


def normalize_reply(value: Any) -> Any:
    """Return a canonical form: without nulls or the SDK's parsed copies, and with sorted keys."""
    if isinstance(value, list):
        return [normalize_reply(item) for item in value]
    if not isinstance(value, dict):
        return value
    normalized = {}
    for key in sorted(value, key=str):
        if value[key] is not None and key not in _PARSED_COPIES:
            normalized[key] = value[key] if key in _FREE_FORM_KEYS else normalize_reply(value[key])
    return normalized


def add_required_keys(value: Any, required: Mapping[str, Json]) -> None:
    """Add missing keys in place. `required` maps an object's `type` to its keys and defaults."""
    if isinstance(value, list):
        for item in value:
            add_required_keys(item, required)
    elif isinstance(value, dict):
        for key in value.keys() - _FREE_FORM_KEYS:
            add_required_keys(value[key], required)
        kind = value.get("type")
        if isinstance(kind, str) and kind in required:
            for key, default in make_mutable_copy(required[kind]).items():
                value.setdefault(key, default)


def is_thinking(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in ("thinking", "redacted_thinking")


def is_reasoning(item: Any) -> bool:
    return is_thinking(item) or (isinstance(item, dict) and item.get("type") == "reasoning")


def drop_signed_thinking(value: Any) -> bool:
    """Remove signed thinking blocks at any depth, in place. Return whether any was removed."""
    has_removed = False
    children = []
    if isinstance(value, dict):
        children = [value[key] for key in value.keys() - _FREE_FORM_KEYS]
    elif isinstance(value, list):
        children = [item for item in value if not _is_signed_thinking(item)]
        has_removed = len(children) < len(value)
        value[:] = children
    for child in children:
        has_removed |= drop_signed_thinking(child)
    return has_removed


def _is_signed_thinking(block: Any) -> bool:
    return is_thinking(block) and bool(block.get("signature") or block.get("data"))
