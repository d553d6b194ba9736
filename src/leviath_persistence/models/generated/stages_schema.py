# Generated from schemas/ by `make`. Do not edit.

from typing import Annotated

from pydantic import AliasChoices, StrictBool, StrictStr

from leviath_persistence.models.base import Model
from leviath_persistence.models.enums import OpenEnum
from leviath_persistence.models.fields import Field
from leviath_persistence.models.frozen import Mapping, Sequence

from .common_schema import ActiveClock, Count, StageModelUse, UnixTime, Usd


class StageRunStatus(OpenEnum):
    """A stage's status. `skipped` means that the run stopped without entering it. Newer writers may add values."""

    PENDING = "pending"
    ACTIVE = "active"
    WAITING_INPUT = "waiting_input"
    COMPLETE = "complete"
    ERROR = "error"
    SKIPPED = "skipped"


class StageVisitRecord(Model):
    """One visit to a stage."""

    id: Annotated[
        StrictStr,
        Field(
            description="The writer's id for the visit; may be empty.",
            json_schema_extra={"x-omit-when": "empty"},
        ),
    ] = ""
    """The writer's id for the visit; may be empty."""

    entered_at: Annotated[UnixTime, Field(description="When the visit began.")]
    """When the visit began."""

    left_at: Annotated[
        UnixTime | None, Field(description="When it ended; null while it is open.")
    ] = None
    """When it ended; null while it is open."""

    prompt_tokens: Annotated[
        Count,
        Field(description="Input tokens of the visit, not counting cache reads or cache writes."),
    ]
    """Input tokens of the visit, not counting cache reads or cache writes."""

    completion_tokens: Annotated[
        Count, Field(description="Tokens that models generated in the visit.")
    ]
    """Tokens that models generated in the visit."""

    cached_tokens: Annotated[
        Count, Field(description="Input tokens read from a provider's prompt cache.")
    ]
    """Input tokens read from a provider's prompt cache."""

    cache_write_tokens: Annotated[
        Count, Field(description="Input tokens written to a provider's prompt cache.")
    ]
    """Input tokens written to a provider's prompt cache."""

    cost_usd: Annotated[
        Usd | None, Field(description="The visit's cost. Null means unknown, not free.")
    ] = None
    """The visit's cost. Null means unknown, not free."""

    unpriced_calls: Annotated[
        Count,
        Field(
            description="The number of model calls with an unknown cost.",
            validation_alias=AliasChoices("unpriced_calls", "unknown_calls"),
        ),
    ]
    """The number of model calls with an unknown cost."""

    cost_is_exact: Annotated[
        StrictBool,
        Field(description="True when the provider itself reported the price of every call."),
    ]
    """True when the provider itself reported the price of every call."""

    cost_priced_usd: Annotated[
        Usd,
        Field(
            description="The total cost of the priced calls; a lower bound when `cost_usd` is null."
        ),
    ]
    """The total cost of the priced calls; a lower bound when `cost_usd` is null."""

    active: Annotated[ActiveClock | None, Field(description="Working time spent in the visit.")] = (
        None
    )
    """Working time spent in the visit."""


class StageRecord(Model):
    """One stage's status and usage over all its visits: an item of `stages.json`."""

    name: Annotated[StrictStr, Field(description="The stage's name.")]
    """The stage's name."""

    index: Annotated[Count, Field(description="The stage's index, from 0.")]
    """The stage's index, from 0."""

    status: Annotated[StageRunStatus, Field(description="The stage's status.")]
    """The stage's status."""

    entered: Annotated[
        StrictBool,
        Field(
            description="True once the run has been in this stage. Files from before 0.3 lack it even on stages that ran."
        ),
    ] = False
    """True once the run has been in this stage. Files from before 0.3 lack it even on stages that ran."""

    prompt_tokens: Annotated[
        Count,
        Field(description="Input tokens of the stage, not counting cache reads or cache writes."),
    ]
    """Input tokens of the stage, not counting cache reads or cache writes."""

    completion_tokens: Annotated[
        Count, Field(description="Tokens that models generated in the stage.")
    ]
    """Tokens that models generated in the stage."""

    cached_tokens: Annotated[
        Count, Field(description="Input tokens read from a provider's prompt cache.")
    ] = 0
    """Input tokens read from a provider's prompt cache."""

    cache_write_tokens: Annotated[
        Count, Field(description="Input tokens written to a provider's prompt cache.")
    ] = 0
    """Input tokens written to a provider's prompt cache."""

    cost_usd: Annotated[
        Usd | None, Field(description="The stage's cost. Null means unknown, not free.")
    ] = None
    """The stage's cost. Null means unknown, not free."""

    unpriced_calls: Annotated[
        Count,
        Field(
            description="The number of model calls with an unknown cost.",
            validation_alias=AliasChoices("unpriced_calls", "unknown_calls"),
        ),
    ] = 0
    """The number of model calls with an unknown cost."""

    cost_is_exact: Annotated[
        StrictBool,
        Field(description="True when the provider itself reported the price of every call."),
    ] = False
    """True when the provider itself reported the price of every call."""

    cost_priced_usd: Annotated[
        Usd,
        Field(
            description="The total cost of the priced calls; a lower bound when `cost_usd` is null."
        ),
    ] = 0.0
    """The total cost of the priced calls; a lower bound when `cost_usd` is null."""

    models: Annotated[
        Sequence[StageModelUse],
        Field(
            description="The models that the stage called, each once.",
            json_schema_extra={"x-omit-when": "empty"},
            validate_default=True,
        ),
    ] = []
    """The models that the stage called, each once."""

    visits: Annotated[
        Sequence[StageVisitRecord],
        Field(description="The first 128 visits to the stage.", validate_default=True),
    ] = []
    """The first 128 visits to the stage."""

    visit_count: Annotated[
        Count, Field(description="The number of visits, including unlisted ones.")
    ] = 0
    """The number of visits, including unlisted ones."""

    region_tokens: Annotated[
        Mapping[str, Count],
        Field(
            description="The largest size in tokens that each region reached here, by region name."
        ),
    ] = {}
    """The largest size in tokens that each region reached here, by region name."""

    first_call_prompt_tokens: Annotated[
        Count | None,
        Field(
            description="The prompt size of the stage's first turn, which is the baseline for growth warnings."
        ),
    ] = None
    """The prompt size of the stage's first turn, which is the baseline for growth warnings."""

    runaway_warned: Annotated[
        StrictBool,
        Field(description="True once the host has warned of unbounded prompt growth."),
    ] = False
    """True once the host has warned of unbounded prompt growth."""

    output_cap_raised: Annotated[
        StrictBool,
        Field(
            description="True once the host has raised the reply size limit after a truncated reply."
        ),
    ] = False
    """True once the host has raised the reply size limit after a truncated reply."""

    started_at: Annotated[
        UnixTime | None, Field(description="When the run was first seen in this stage.")
    ] = None
    """When the run was first seen in this stage."""

    ended_at: Annotated[
        UnixTime | None, Field(description="When the stage first became complete.")
    ] = None
    """When the stage first became complete."""

    active: Annotated[ActiveClock | None, Field(description="Working time spent in the stage.")] = (
        None
    )
    """Working time spent in the stage."""
