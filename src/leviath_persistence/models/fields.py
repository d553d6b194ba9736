"""The `Field` and `TypeAliasType` that generated code calls."""

import operator
from functools import partial
from typing import TYPE_CHECKING, Any

import pydantic
from pydantic_core import PydanticCustomError

from leviath_persistence.models.enums import check_undeclared_value

OTHER_UNION_MEMBER = "wrong_branch"
"""The type of the error that says that a value belongs to another member of its union."""

# These run for every key of every entry, so they are built-ins and not lambdas.
_OMIT_WHEN = {"null": partial(operator.is_, None), "empty": operator.not_}


def _validate_unknown_tag(declared_tags: list[str], tag: str) -> str:
    """Validate the tag of a union's fallback member, such as `UnknownWaitReason`."""
    if tag in declared_tags:
        raise PydanticCustomError(OTHER_UNION_MEMBER, "the tag belongs to another union member")
    check_undeclared_value(tag)
    return tag


def Field(**options: Any) -> Any:
    """Call pydantic's `Field`, and apply the schema keywords that pydantic ignores."""
    keywords = options.get("json_schema_extra", {})
    if "x-omit-when" in keywords:
        options["exclude_if"] = _OMIT_WHEN[keywords["x-omit-when"]]
    if "validation_alias" in options:
        options["alias_priority"] = 1  # The `alias_generator` of a subclass renames this key too.
    field = pydantic.Field(**options)
    if "not" in keywords:
        field.metadata.append(
            pydantic.AfterValidator(partial(_validate_unknown_tag, keywords["not"]["enum"]))
        )
    return field


if TYPE_CHECKING:
    from typing_extensions import TypeAliasType as TypeAliasType
else:

    def TypeAliasType(name: str, value: Any) -> Any:
        """Return `value` itself, because pydantic checks each value of a named alias for cycles."""
        return value
