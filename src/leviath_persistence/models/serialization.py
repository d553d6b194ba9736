"""Serialization of non-model classes inside pydantic types, such as a FastAPI response."""

from collections.abc import Callable
from typing import Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema


def build_serialization_schema(
    cls: type,
    serialized_type: type,
    convert: Callable[[Any], object],
    handler: GetCoreSchemaHandler,
) -> CoreSchema:
    """Return a schema that serializes `cls` as the `serialized_type` from `convert`."""
    serialized_schema = handler.generate_schema(serialized_type)
    return core_schema.json_or_python_schema(
        json_schema=serialized_schema,
        python_schema=core_schema.is_instance_schema(cls),
        serialization=core_schema.wrap_serializer_function_ser_schema(
            # Only a wrap serializer passes `include` and `exclude` on to the converted value.
            lambda value, serialize: serialize(convert(value)),
            schema=serialized_schema,
        ),
    )
