"""Parsing of JSON documents into models."""

import json
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Annotated, Any, Generic, TypeVar

from pydantic import GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import core_schema, from_json

from leviath_persistence.codec.error_collection import collect_all_faults
from leviath_persistence.errors import Fault, InvalidDocument
from leviath_persistence.models.frozen import LONE_SURROGATE, TOO_DEEP, Sequence
from leviath_persistence.models.generated import ContextSnapshot, RunMeta, StageRecord

T = TypeVar("T")

# Each pydantic error holds its own copy of the JSON input, which can exhaust memory. A
# single-member union reports one error instead, and `_collect_faults` then finds the details.
# `custom_error_schema` would also report one error, but it converts a KeyboardInterrupt into it.
_ONE_ERROR = GetPydanticSchema(
    lambda source, handler: core_schema.union_schema(
        [handler(source)],
        auto_collapse=False,
        mode="left_to_right",
        custom_error_type="invalid_document",
        custom_error_message="is invalid",
    )
)


class Document(Generic[T]):
    """A JSON document type, such as `meta.json`, and its parser."""

    def __init__(self, file_name: str, model: Any) -> None:
        self.file_name = file_name
        self._model = model

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        annotated_model: Any = Annotated[self._model, _ONE_ERROR]
        return TypeAdapter(annotated_model)

    def load(self, data: bytes | str, source: str | None = None, **options: Any) -> T:
        """Parse `data`, or raise `InvalidDocument`. `options` go to pydantic's `validate_json`."""
        if isinstance(data, str):
            # With `surrogatepass`, a lone surrogate is reported with its line number, as in a file.
            data = data.encode(errors="surrogatepass")
        data = data.removeprefix(BOM_UTF8)
        try:
            return self._adapter.validate_json(data, **options)
        except ValidationError:
            pass
        # Raise outside the `except` block, so that pydantic's error, which holds the input, is not
        # chained.
        raise InvalidDocument(source or self.file_name, *self._collect_faults(data, options))

    def try_convert(self, value: object) -> T | None:
        """Validate already parsed JSON without serializing it. Return None if that fails."""
        with suppress(ValidationError):
            return self._adapter.validate_python(value)
        return None

    def _collect_faults(self, data: bytes, options: dict[str, Any]) -> list[Fault]:
        try:
            value = from_json(data)
        except ValueError as parse_error:
            return [Fault("", _describe_parse_error(str(parse_error), data))]
        actual_document = identify_by_keys(value)
        if actual_document is not None and actual_document is not self:
            return [Fault("", f"expected a {self.file_name}, got a {actual_document.file_name}")]
        check = partial(TypeAdapter(self._model).validate_python, **options)
        return collect_all_faults(value, len(data), check)


META_FILE = "meta.json"
CONTEXT_FILE = "context.json"
STAGES_FILE = "stages.json"
ANSWER_FILE = "final_output"
VIEWS = ANSWER_FILE, CONTEXT_FILE, STAGES_FILE, META_FILE
"""The materialized views of a run's current state, in write order."""

META = Document[RunMeta](META_FILE, RunMeta)
CONTEXT = Document[ContextSnapshot](CONTEXT_FILE, ContextSnapshot)
STAGES = Document[tuple[StageRecord, ...]](STAGES_FILE, Sequence[StageRecord])
DOCUMENTS: tuple[Document[Any], ...] = (META, CONTEXT, STAGES)


def identify_by_keys(value: object) -> Document[Any] | None:
    """Return the document type whose required keys `value` has, or None."""
    if isinstance(value, list):
        return STAGES if value and _has_required_keys(value[0], StageRecord) else None
    if _has_required_keys(value, RunMeta):
        return META
    return CONTEXT if _has_required_keys(value, ContextSnapshot) else None


def _has_required_keys(value: object, model: Any) -> bool:
    required = (key for key, field in model.model_fields.items() if field.is_required())
    return isinstance(value, dict) and all(key in value for key in required)


def _describe_parse_error(error_text: str, data: bytes) -> str:
    description, _, location = error_text.rpartition(" at ")
    if not data.strip():
        return "the file is empty; expected JSON"
    if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) or data[:2].count(0) == 1:
        return "the file is UTF-16 (or UTF-32); expected UTF-8"
    if description.startswith("EOF"):
        return f"the JSON is truncated at {location}"
    if description.startswith("recursion limit"):
        return f"{TOO_DEEP} ({location})"
    if "surrogate" in description or description.startswith("unexpected end of hex escape"):
        return f"the text at {location} {LONE_SURROGATE}"
    if description.startswith("invalid unicode"):
        return f"the text at {location} is not valid UTF-8; save the file as UTF-8"
    return f"not JSON: {error_text}"


Json = bytes | str | Mapping[str, Any] | list[Any]
"""JSON text, or an already parsed JSON value."""


def _to_json_text(data: Json, source: str) -> bytes | str:
    if isinstance(data, (bytes, bytearray, str)):
        return data
    if not isinstance(data, (Mapping, list)):
        raise InvalidDocument(
            source, Fault("", f"expected bytes, str or parsed JSON, got {type(data)}")
        )
    try:
        return json.dumps(dict(data) if isinstance(data, Mapping) else data)
    except (TypeError, ValueError, RecursionError) as error:
        cause = f"not JSON: {error}"
    raise InvalidDocument(source, Fault("", cause))


def load_meta(data: Json) -> RunMeta:
    """Parse a `meta.json` of any Leviath release, or the response of `lev serve`.

    Raises `InvalidDocument` if `data` does not match the schema.
    """
    return META.load(_to_json_text(data, META_FILE))


def load_context(data: Json) -> ContextSnapshot:
    """Parse a `context.json` of any Leviath release, or the response of `lev serve`.

    Raises `InvalidDocument` if `data` does not match the schema.
    """
    context = CONTEXT.try_convert(data) if type(data) is dict else None
    return context or CONTEXT.load(_to_json_text(data, CONTEXT_FILE))


def load_stages(data: Json) -> tuple[StageRecord, ...]:
    """Parse a `stages.json` of any Leviath release, or the response of `lev serve`.

    Raises `InvalidDocument` if `data` does not match the schema.
    """
    text = _to_json_text(data, STAGES_FILE)
    try:
        return STAGES.load(text)
    except InvalidDocument:
        reply = None  # `lev serve` wraps the list in an object.
        with suppress(ValueError, RecursionError):
            reply = json.loads(text)
        if not (isinstance(reply, dict) and "stages" in reply):
            raise
    return STAGES.load(json.dumps(reply["stages"]))
