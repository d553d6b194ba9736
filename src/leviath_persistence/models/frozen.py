"""Immutable containers, and validation of free-form JSON against Leviath's limits."""

from collections import abc
from collections.abc import Iterable
from math import isfinite
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeAlias, TypeVar

from pydantic import AfterValidator, GetPydanticSchema, ValidationInfo
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from leviath_persistence.models.generated.depths import DEPTHS

MAX_NESTING = 127
TOO_DEEP = f"nested too deep: the limit is {MAX_NESTING} levels, counted from the document root"
LONE_SURROGATE = "contains a lone surrogate, which UTF-8 cannot encode"

_INT_OVERFLOWS_DOUBLE = 2**1024 - 2**970


class _Frozen:
    __slots__ = ()

    def _reject_mutation(self, *_arguments: object, **_keywords: object) -> NoReturn:
        raise TypeError("values inside a model are immutable; modify a copy")

    __setitem__ = __delitem__ = clear = pop = _reject_mutation


class FrozenDict(_Frozen, dict[str, Any]):
    """An immutable dict."""

    __slots__ = ()
    __ior__ = popitem = setdefault = update = _Frozen._reject_mutation

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return freeze_json, (dict(self),)

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: object, _handler: object) -> CoreSchema:
        # pydantic calls this when it puts a field's default into a JSON Schema.
        return core_schema.no_info_after_validator_function(cls, core_schema.dict_schema())


class FrozenList(_Frozen, list[Any]):
    """An immutable list."""

    __slots__ = ()
    __iadd__ = __imul__ = append = extend = insert = remove = reverse = sort = (
        _Frozen._reject_mutation
    )

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return freeze_json, (list(self),)


class _NotJsonError(Exception):
    def __init__(self, cause: str) -> None:
        self.cause = cause
        self.path: tuple[str | int, ...] = ()


def freeze_json(value: Any, max_depth: int = MAX_NESTING) -> Any:
    """Return an immutable copy of a JSON value, or raise a validation error."""
    try:
        return _freeze_value(value, max_depth)
    except _NotJsonError as error:
        path = () if error.cause == TOO_DEEP else error.path
        context = {"cause": error.cause, "path": path}
    raise PydanticCustomError("json_value", "{cause}", context)


def _validate_json_value(value: Any, info: ValidationInfo) -> Any:
    # Only free-form values have unbounded depth, so the document's nesting limit is checked here.
    model_name = (info.config or {}).get("title", "")
    return freeze_json(value, MAX_NESTING - DEPTHS.get(model_name, 0))


def _freeze_value(value: Any, max_depth: int) -> Any:
    if isinstance(value, (list, tuple)):
        return FrozenList(_freeze_items(list(value), enumerate(value), max_depth))
    # `isinstance` with `Mapping` is slow, so exclude the common types first.
    if not isinstance(value, (str, int, float)) and isinstance(value, (dict, abc.Mapping)):
        _check_keys(value)
        return FrozenDict(_freeze_items(dict(value), value.items(), max_depth))
    return _freeze_scalar(value)


def _freeze_items(copy: Any, items: Iterable[tuple[str | int, Any]], max_depth: int) -> Any:
    """Freeze `items`, pairs of an index or key and a value, into the list or dict `copy`."""
    if not max_depth:
        raise _NotJsonError(TOO_DEEP)
    for key, item in items:
        # Fast path: the most common items need no conversion, and a call for each triples the time.
        is_plain_text = type(item) is str and item.isascii()
        if is_plain_text or (type(item) is int and item.bit_length() <= 64):
            continue
        try:
            copy[key] = _freeze_value(item, max_depth - 1)
        except _NotJsonError as error:
            error.path = (key, *error.path)
            raise
    return copy


def _check_keys(keys: Iterable[Any]) -> None:
    try:
        "".join(keys).encode()
    except TypeError:
        raise _NotJsonError("keys must be strings") from None
    except UnicodeEncodeError:
        raise _NotJsonError(f"a key {LONE_SURROGATE}") from None


def _freeze_scalar(value: Any) -> Any:
    if isinstance(value, float) and isfinite(value):
        return float(value)
    if value is None or value is True or value is False:
        return value
    if isinstance(value, int) and abs(value) < _INT_OVERFLOWS_DOUBLE:
        return int(value)
    if isinstance(value, (int, float)):
        raise _NotJsonError("must be a finite number that fits a double")
    if not isinstance(value, str):
        raise _NotJsonError(f"{type(value).__name__} is not a JSON type")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise _NotJsonError(LONE_SURROGATE) from None
    return str.__str__(value)  # Convert a subclass, such as an enum member, to `str`.


JsonValue: TypeAlias = Annotated[Any, AfterValidator(_validate_json_value)]

# Generated code imports these two names. They accept any list or dict, and validate to a tuple or a
# FrozenDict.
if TYPE_CHECKING:
    from collections.abc import Mapping as Mapping
    from collections.abc import Sequence as Sequence
else:
    _Key = TypeVar("_Key")
    _Item = TypeVar("_Item")
    # Without `fail_fast`, rejecting a file with many errors takes 1,000 times its size in memory.
    # For dicts, pydantic offers the option only in the core schema.
    _FAIL_FAST = GetPydanticSchema(lambda source, handler: {**handler(source), "fail_fast": True})
    Sequence = Annotated[tuple[_Item, ...], _FAIL_FAST]
    Mapping = Annotated[dict[_Key, _Item], _FAIL_FAST, AfterValidator(FrozenDict)]
