"""Unknown keys that duplicate a declared one, and would otherwise be serialized twice."""

from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticCustomError


def merge_aliases(model: Any, _context: object, /) -> None:
    """The `model_post_init` of a model with `x-aliases`.

    pydantic reads one spelling of a key, and retains any other as an unknown key.
    """
    if not model.__pydantic_extra__:
        return
    for name, aliases in model.__aliases__.items():
        for alias in aliases:
            if alias in model.__pydantic_extra__:
                _merge_alias(model, name, alias)


def _merge_alias(model: BaseModel, name: str, alias: str) -> None:
    field_values = vars(model)
    raw_value = _pop_unknown_key(model, alias)
    try:
        reparsed = model.model_validate(field_values | {name: raw_value}, by_name=True)
    except ValidationError:
        raise _build_conflict_error(name, alias) from None
    if name not in model.model_fields_set:  # An `alias_generator` has replaced the aliases.
        field_values[name] = vars(reparsed)[name]
        model.model_fields_set.add(name)
    elif vars(reparsed)[name] != field_values[name]:
        raise _build_conflict_error(name, alias)


def _build_conflict_error(name: str, alias: str) -> PydanticCustomError:
    message = "is an alias of '{name}', and the two values differ"
    return PydanticCustomError("alias_conflict", message, {"name": name, "path": (alias,)})


def drop_computed_keys(model: BaseModel) -> BaseModel:
    """Discard the stored values of a subclass's computed fields, which are computed again."""
    for name, field in type(model).model_computed_fields.items():
        for key in {name, field.alias or name}.intersection(model.model_extra or ()):
            _pop_unknown_key(model, key)
    return model


def _pop_unknown_key(model: BaseModel, key: str) -> Any:
    assert model.__pydantic_extra__ is not None
    model.model_fields_set.discard(key)
    return model.__pydantic_extra__.pop(key)
