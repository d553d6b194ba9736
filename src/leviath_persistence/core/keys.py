"""The mapping from component fields to model keys.

A field is saved under the key of the same name, unless its `metadata` overrides it. `make` checks
that the schemas declare each key.
"""

from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any

NOT_SAVED: Mapping[str, None] = {"key": None}
"""Field metadata: the field is not persisted."""

SAVED_AS_A_FILE = NOT_SAVED
"""Field metadata: the field is saved as a separate file, and has no key."""


def saved_as(key: str) -> Mapping[str, str]:
    """Return the metadata of a field that is saved under `key`."""
    return {"key": key}


@cache
def get_keys_by_field(component_class: type) -> Mapping[str, str]:
    keys = {field.name: field.metadata.get("key", field.name) for field in fields(component_class)}
    return {name: key for name, key in keys.items() if key is not None}


def get_values_by_key(component_class: type, component: object) -> dict[str, Any]:
    """Return the component's values by key, ignoring fields that a subclass adds."""
    return {
        key: getattr(component, name) for name, key in get_keys_by_field(component_class).items()
    }


def get_constructor_arguments(
    model: object, component_class: type, **overrides: Any
) -> dict[str, Any]:
    """Return the keyword arguments that construct `component_class` from `model`."""
    keys = get_keys_by_field(component_class)
    values = vars(model)  # Attribute access would emit a warning for a deprecated key.
    return {name: values[key] for name, key in keys.items()} | overrides
