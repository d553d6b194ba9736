"""Enum base classes. An *open* enum also accepts undeclared values from a newer Leviath."""

import enum
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, Self, TypeVar, cast

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic_core import CoreSchema, PydanticCustomError, PydanticKnownError, core_schema

T = TypeVar("T")

_UNKNOWN = "<unknown>"

# pydantic's validation context is not used, because it belongs to the validators of subclasses.
_rejects_undeclared_values = ContextVar("rejects_undeclared_values", default=False)


def call_with_closed_enums(validate: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
    """Call `validate` so that every open enum rejects a value that its schema does not declare."""
    # Unlike a reset in a `finally` block, a copied context is safe from KeyboardInterrupt.
    context = copy_context()
    context.run(_rejects_undeclared_values.set, True)
    return context.run(validate, *arguments, **options)


def check_undeclared_value(value: str) -> None:
    """Reject the undeclared enum `value`, unless a document is being parsed."""
    if _rejects_undeclared_values.get():
        cause = f"{value!r} is not a value that Leviath 0.6.4 declares"
        raise PydanticCustomError("unknown_word", "{cause}", {"cause": cause})


class StrEnum(enum.StrEnum):
    """The base class of the generated enums."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        # Serialize a member as a `str`. By default pydantic reads `value`, which runs Python code.
        return {**handler(source), "serialization": core_schema.simple_ser_schema("str")}


class OpenEnum(StrEnum):
    """An enum that accepts undeclared values when it is parsed from a document."""

    @property
    def known(self) -> bool:
        """Whether the schema declares this value."""
        return self._name_ != _UNKNOWN

    @classmethod
    def _parse_value(cls, value: str) -> Self:
        member: Any = cls._value2member_map_.get(value)
        if member is None:
            member = str.__new__(cls, value)
            member._name_ = _UNKNOWN
            member._value_ = value
        return cast(Self, member)

    @classmethod
    def _validate_value(cls, value: object) -> Self:
        if type(value) is cls:
            return value
        if not isinstance(value, str):
            raise PydanticKnownError("string_type")
        member = cls._parse_value(value)
        if not member.known:
            value.encode()  # A lone surrogate raises a ValueError, which pydantic reports.
            check_undeclared_value(value)
        return member

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self._parse_value, (self._value_,)

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: object, _handler: object) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(
            cls._validate_value,
            ref=f"{cls.__module__}.{cls.__name__}",
            serialization=core_schema.simple_ser_schema("str"),
        )

    @classmethod
    def __get_pydantic_json_schema__(
        cls, _schema: CoreSchema, _handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return {
            "title": cls.__name__,
            "description": (cls.__doc__ or "").strip(),
            "type": "string",
            "x-extensible-enum": [member.value for member in cls],
        }
