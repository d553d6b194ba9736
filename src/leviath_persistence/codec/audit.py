"""Strict validation: report everything that Leviath 0.6.4 rejects, even if `load_*` accepts it."""

import json
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

from leviath_persistence.codec.load import Document
from leviath_persistence.errors import Fault, InvalidDocument
from leviath_persistence.models import generated
from leviath_persistence.models.base import Model
from leviath_persistence.models.enums import call_with_closed_enums
from leviath_persistence.models.validation_errors import MISSING_KEY, UNKNOWN_KEY, JsonPath

_PROBE = "\0probe"
"""A sentinel key. A model reports it as unknown, whereas a map or free-form JSON accepts it."""
_MAX_PROBES = 200

UNRELEASED_ALIASES: tuple[str, ...] = ("unknown_calls",)
"""The `x-aliases` that anticipate a later release. Leviath 0.6.4 ignores keys with these names."""


def audit_document(document: Document[Any], data: bytes) -> list[Fault]:
    """Return the validation errors of `data`. The list is empty if Leviath 0.6.4 accepts it."""
    faults = list(call_with_closed_enums(_collect_load_faults, document, data))
    is_readable = not any(fault.pointer == "" for fault in faults)
    if is_readable:
        faults += _find_parser_faults(document, data)
        faults += _find_keys_missing_for_leviath(document, data)
    if data.startswith(BOM_UTF8):
        faults.insert(0, Fault("", "starts with a byte order mark; expected UTF-8 without one"))
    return list(dict.fromkeys(faults))


def _collect_load_faults(
    document: Document[Any], data: bytes | str, **options: Any
) -> tuple[Fault, ...]:
    try:
        document.load(data, **options)
    except InvalidDocument as error:
        return error.faults
    return ()


def find_unknown_keys(document: Document[Any], data: bytes) -> list[Fault]:
    """Return a fault for each key in `data` that the schemas lack."""
    try:
        # pydantic also reports the second spelling of a key that is present under two.
        value = json.loads(data, object_hook=_drop_redundant_aliases)
    except (ValueError, RecursionError):
        return []  # `audit_document` reports the parse error.
    faults = _collect_load_faults(document, json.dumps(value), extra="forbid")
    return [fault for fault in faults if fault.cause == UNKNOWN_KEY]


def _drop_redundant_aliases(json_object: dict[str, Any]) -> dict[str, Any]:
    for alias, key in get_keys_by_alias().items():
        if key in json_object:
            json_object.pop(alias, None)
    return json_object


@cache
def get_keys_by_alias() -> dict[str, str]:
    """Return the key that each of the schemas' `x-aliases` stands for."""
    return {
        alias: model.model_fields[name].serialization_alias or name
        for model in vars(generated).values()
        if isinstance(model, type) and issubclass(model, Model)
        for name, aliases in model.__aliases__.items()
        for alias in aliases
    }


def _find_keys_missing_for_leviath(document: Document[Any], data: bytes) -> list[Fault]:
    """Return a fault for each required key that is present only under an unreleased alias."""
    if not any(alias.encode() in data for alias in UNRELEASED_ALIASES):
        return []

    def drop_aliases(json_object: dict[str, Any]) -> dict[str, Any]:
        return {key: item for key, item in json_object.items() if key not in UNRELEASED_ALIASES}

    try:
        value = json.loads(data, object_hook=drop_aliases)
    except (ValueError, RecursionError):
        return []  # `_collect_load_faults` has reported the parse error.
    return [
        fault
        for fault in _collect_load_faults(document, json.dumps(value))
        if fault.cause == MISSING_KEY
    ]


class _ObjectWithDuplicateKeys(dict[str, Any]):
    """A parsed JSON object that had `duplicate_keys`. It also contains the `_PROBE` key."""

    duplicate_keys: list[str]


class _DuplicateKeyParser:
    """A JSON parser that preserves duplicate keys and the integer -0 in its result."""

    def __init__(self) -> None:
        self.has_duplicate_or_negative_zero = False

    def parse(self, data: bytes) -> Any:
        return json.loads(data, object_pairs_hook=self._parse_object, parse_int=self._parse_integer)

    def _parse_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        json_object = dict(pairs)
        if len(json_object) == len(pairs):
            return json_object
        self.has_duplicate_or_negative_zero = True
        counts = Counter(key for key, _ in pairs)
        marked_object = _ObjectWithDuplicateKeys({**json_object, _PROBE: None})
        marked_object.duplicate_keys = [key for key, count in counts.items() if count > 1]
        return marked_object

    def _parse_integer(self, digits: str) -> float:
        if digits != "-0":
            return int(digits)
        self.has_duplicate_or_negative_zero = True
        return -0.0  # Leviath parses -0 as a float, and rejects it in an integer field.


def _find_parser_faults(document: Document[Any], data: bytes) -> list[Fault]:
    """Return the errors specific to Leviath's parser: -0 as an integer, and duplicate fields."""
    parser = _DuplicateKeyParser()
    try:
        value = parser.parse(data)
        if not parser.has_duplicate_or_negative_zero:
            return []
        duplicates = list(_find_duplicate_keys(value, ()))
        negative_zero_faults = _collect_load_faults(document, json.dumps(value))
    except (ValueError, RecursionError):
        return []  # `_collect_load_faults` has reported the parse error.

    faults = [fault for fault in negative_zero_faults if not fault.pointer.endswith(_PROBE)]
    is_declared: dict[JsonPath, bool] = {}
    for path, key in duplicates:
        # All items of a list have the same type, so normalize each index to 0 and probe once.
        normalized_path = (*(0 if isinstance(step, int) else step for step in path), key)
        if normalized_path not in is_declared and len(is_declared) < _MAX_PROBES:
            is_declared[normalized_path] = _is_declared_key(
                document, _prune_lists(value, path), normalized_path
            )
        if is_declared.get(normalized_path):
            faults.append(Fault.at((*path, key), "duplicate key; expected each field once"))
    return faults


def _find_duplicate_keys(value: object, path: JsonPath) -> Iterator[tuple[JsonPath, str]]:
    """Yield the object path and the key of each duplicate key in `value`."""
    if isinstance(value, _ObjectWithDuplicateKeys):
        for key in value.duplicate_keys:
            yield path, key
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _find_duplicate_keys(child, (*path, key))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from _find_duplicate_keys(child, (*path, index))


def _prune_lists(value: Any, path: JsonPath) -> Any:
    """Return `value` with each list on `path` reduced to the item that `path` selects."""
    if not path:
        return value
    inner = _prune_lists(value[path[0]], path[1:])
    return [inner] if isinstance(value, list) else {**value, path[0]: inner}


def _is_declared_key(document: Document[Any], value: object, path: JsonPath) -> bool:
    """Return whether `path` is a declared field. Leviath allows duplicates of any other key."""
    faults = _collect_load_faults(document, json.dumps(value), extra="forbid")
    unknown = {fault.pointer for fault in faults if fault.cause == UNKNOWN_KEY}
    is_in_a_model = Fault.at((*path[:-1], _PROBE), "").pointer in unknown
    return is_in_a_model and Fault.at(path, "").pointer not in unknown
