# Generated from schemas/ by `make`. Do not edit.

from typing import Annotated

from pydantic import StrictBool, StrictInt, StrictStr

from leviath_persistence.models.base import Model
from leviath_persistence.models.fields import Field, TypeAliasType
from leviath_persistence.models.frozen import Sequence

ReplyPath = TypeAliasType("ReplyPath", Sequence[StrictInt | StrictStr])


class KeptReply(Model):
    """The layout of a reply template: how to rebuild a model's reply from its entry."""

    api: Annotated[StrictStr, Field(description="The module of `providers` that recorded it.")]
    """The module of `providers` that recorded it."""

    model: Annotated[StrictStr, Field(description="The model's name in the reply.")] = ""
    """The model's name in the reply."""

    asked_model: Annotated[
        StrictStr | None,
        Field(
            description="The model's name in the request, if any.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The model's name in the request, if any."""

    texts: Annotated[
        Sequence[ReplyPath],
        Field(
            description="For each segment of the entry's text: its start offset, its end offset, and its path in the reply.",
            json_schema_extra={"x-omit-when": "empty"},
        ),
    ] = []
    """For each segment of the entry's text: its start offset, its end offset, and its path in the reply."""

    calls: Annotated[
        Sequence[ReplyPath],
        Field(
            description="The path of each tool call. Calls that the entry lacks must not be run.",
            json_schema_extra={"x-omit-when": "empty"},
        ),
    ] = []
    """The path of each tool call. Calls that the entry lacks must not be run."""

    request_checksum: Annotated[
        StrictInt | None,
        Field(
            description="The checksum of the request, if the reply has signed thinking.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The checksum of the request, if the reply has signed thinking."""

    continues: Annotated[
        StrictBool,
        Field(
            description="Whether the reply continues a paused turn.",
            json_schema_extra={"x-omit-when": "empty"},
        ),
    ] = False
    """Whether the reply continues a paused turn."""

    is_plain: Annotated[
        StrictBool,
        Field(
            description="Whether the reply is a complete text that a request can rebuild from the entry alone.",
            json_schema_extra={"x-omit-when": "empty"},
        ),
    ] = False
    """Whether the reply is a complete text that a request can rebuild from the entry alone."""
