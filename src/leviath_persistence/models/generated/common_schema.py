# Generated from schemas/ by `make`. Do not edit.

from typing import Annotated

from pydantic import StrictFloat, StrictInt, StrictStr

from leviath_persistence.models.base import Model
from leviath_persistence.models.fields import Field, TypeAliasType

Count = TypeAliasType("Count", Annotated[StrictInt, Field(ge=0, le=18446744073709551615)])


UInt32 = TypeAliasType("UInt32", Annotated[StrictInt, Field(ge=0, le=4294967295)])


UnixTime = TypeAliasType(
    "UnixTime",
    Annotated[StrictInt, Field(ge=-9223372036854775808, le=9223372036854775807)],
)


Usd = TypeAliasType(
    "Usd",
    Annotated[StrictFloat, Field(ge=-1.7976931348623157e308, le=1.7976931348623157e308)],
)


MimeType = TypeAliasType(
    "MimeType",
    Annotated[
        StrictStr,
        Field(pattern="^\\s*[A-Za-z0-9!#$&^_.+*-]+/[A-Za-z0-9!#$&^_.+*-]+\\s*$"),
    ],
)


class ActiveClock(Model):
    """A clock for working time, which excludes pauses and waits for a person."""

    banked_secs: Annotated[
        Count, Field(description="The total seconds of all closed intervals.")
    ] = 0
    """The total seconds of all closed intervals."""

    since: Annotated[
        UnixTime | None,
        Field(description="The start of the open interval; null while the clock is stopped."),
    ] = None
    """The start of the open interval; null while the clock is stopped."""


class StageModelUse(Model):
    """A model that was called, and its provider."""

    provider: Annotated[
        StrictStr, Field(description="The provider's name, as configured in the host.")
    ]
    """The provider's name, as configured in the host."""

    model: Annotated[StrictStr, Field(description="The model's name at that provider.")]
    """The model's name at that provider."""
