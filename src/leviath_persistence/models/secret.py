"""The secret type, which is redacted in every output except `dump_meta`."""

from typing import Any

from pydantic import SecretStr
from pydantic_core import CoreSchema, core_schema

from leviath_persistence.errors import Fault, InvalidDocument
from leviath_persistence.models.callback_url import REDACTED_PREFIX

URL_KEYS = ("callback_url",)
SECRET_KEYS = (*URL_KEYS, "callback_secret")
"""The keys of `RunMeta` that every output except `dump_meta` redacts."""


def require_unredacted(meta: object, source: str) -> None:
    """Raise `InvalidDocument` if `meta` was parsed from a dump that redacted its webhook."""
    for key in URL_KEYS:
        if (vars(meta)[key] or "").startswith(REDACTED_PREFIX):
            cause = (
                "is redacted, as in pydantic's JSON, so the webhook URL and secret are lost; "
                "serialize the meta with dump_meta, or set both again"
            )
            raise InvalidDocument(source, Fault.at([key], cause))


class _RedactedString(str):
    """A string whose `repr` is redacted, for debuggers that inspect a `Secret`."""

    def __repr__(self) -> str:
        return "'**********'"


class Secret(SecretStr):
    """A string that is redacted in `repr` and `str`, and null in JSON.

    `get_secret_value()` returns the text.
    """

    def __init__(self, secret_value: str) -> None:
        super().__init__(_RedactedString(secret_value))

    def get_secret_value(self) -> str:
        return str(super().get_secret_value())

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        text = core_schema.no_info_after_validator_function(
            cls, core_schema.str_schema(strict=True)
        )
        return core_schema.no_info_before_validator_function(
            _unwrap_secret,
            text,
            serialization=core_schema.plain_serializer_function_ser_schema(
                _serialize_secret, info_arg=True
            ),
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, _schema: CoreSchema, handler: Any) -> dict[str, Any]:
        if handler.mode == "serialization":
            return {"type": "null"}
        return {"type": "string", "writeOnly": True}


def _unwrap_secret(value: object) -> object:
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def _serialize_secret(secret: Secret, info: core_schema.SerializationInfo) -> Secret | None:
    return None if info.mode_is_json() else secret
