# Generated from schemas/ by `make`. Do not edit.

from typing import Annotated

from pydantic import StrictBool, StrictStr

from leviath_persistence.models.base import Model
from leviath_persistence.models.fields import Field
from leviath_persistence.models.frozen import Mapping, Sequence

from .common_schema import Count, UnixTime
from .meta_schema import Artifact, RunStatus


class WebhookAnswer(Model):
    """A run's answer, with its text."""

    content: Annotated[StrictStr, Field(description="The text.")]
    """The text."""

    format: Annotated[
        StrictStr | None,
        Field(
            description="Its format, such as `json`.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Its format, such as `json`."""

    stage: Annotated[StrictStr, Field(description="The stage that submitted it.")]
    """The stage that submitted it."""

    submitted_at: Annotated[UnixTime, Field(description="When it was submitted.")]
    """When it was submitted."""

    truncated: Annotated[StrictBool, Field(description="True if it was truncated to 256 KiB.")] = (
        False
    )
    """True if it was truncated to 256 KiB."""

    artifacts: Annotated[
        Sequence[Artifact | StrictStr],
        Field(
            description="Files submitted with it. Releases before 0.6 store only paths.",
            json_schema_extra={"x-omit-when": "empty"},
            validate_default=True,
        ),
    ] = []
    """Files submitted with it. Releases before 0.6 store only paths."""


class WebhookTokens(Model):
    """Token counts in a webhook."""

    prompt: Annotated[Count, Field(description="Input tokens.")]
    """Input tokens."""

    completion: Annotated[Count, Field(description="Tokens that models generated.")]
    """Tokens that models generated."""


class WebhookEvent(Model):
    """One delivery of the webhook."""

    event: Annotated[
        StrictStr,
        Field(description="The event type: `agent_completed`, for any outcome."),
    ]
    """The event type: `agent_completed`, for any outcome."""

    delivery_id: Annotated[
        StrictStr,
        Field(description="The same on each retry, so that a receiver can deduplicate."),
    ]
    """The same on each retry, so that a receiver can deduplicate."""

    run_id: Annotated[StrictStr, Field(description="The run that stopped.")]
    """The run that stopped."""

    agent_id: Annotated[StrictStr, Field(description="The agent's name.")]
    """The agent's name."""

    status: Annotated[RunStatus, Field(description="How the run ended.")]
    """How the run ended."""

    result: Annotated[StrictStr | None, Field(description="The run's error, not its answer.")] = (
        None
    )
    """The run's error, not its answer."""

    final_output: Annotated[
        WebhookAnswer | None, Field(description="The answer, if there is one.")
    ] = None
    """The answer, if there is one."""

    metadata: Annotated[Mapping[str, StrictStr], Field(description="The run's labels.")] = {}
    """The run's labels."""

    tokens: Annotated[
        WebhookTokens,
        Field(description="The run's token usage. It can lag the totals in the run's meta."),
    ]
    """The run's token usage. It can lag the totals in the run's meta."""

    empty_output: Annotated[
        StrictBool,
        Field(description="True if the run stopped with no answer and no file changed."),
    ] = False
    """True if the run stopped with no answer and no file changed."""

    splits_degraded: Annotated[
        Count,
        Field(
            description="The number of fan-outs that proceeded without a valid split of the work."
        ),
    ] = 0
    """The number of fan-outs that proceeded without a valid split of the work."""

    broken_scripts: Annotated[
        Sequence[StrictStr],
        Field(description="Scripts of the agent that could not be run."),
    ] = []
    """Scripts of the agent that could not be run."""
