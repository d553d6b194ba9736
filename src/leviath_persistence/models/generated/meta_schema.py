# Generated from schemas/ by `make`. Do not edit.

from typing import Annotated, Literal, cast

from pydantic import AliasChoices, StrictBool, StrictStr

from leviath_persistence.models.base import Model
from leviath_persistence.models.callback_url import CallbackUrl
from leviath_persistence.models.enums import OpenEnum, StrEnum
from leviath_persistence.models.fields import Field, TypeAliasType
from leviath_persistence.models.frozen import JsonValue, Mapping, Sequence
from leviath_persistence.models.secret import Secret

from .common_schema import (
    ActiveClock,
    Count,
    MimeType,
    StageModelUse,
    UInt32,
    UnixTime,
    Usd,
)


class RunStatus(OpenEnum):
    """A run's status. `complete_interactive` is finished but still accepts messages. Newer writers may add values."""

    STARTING = "starting"
    RUNNING = "running"
    WAITING_INPUT = "waiting_input"
    COMPLETE = "complete"
    COMPLETE_INTERACTIVE = "complete_interactive"
    PAUSED = "paused"
    ERROR = "error"
    CANCELLED = "cancelled"


class RunFlags(Model):
    """Counters and flags that describe a run's outcome."""

    modified_files: Annotated[
        Sequence[StrictStr],
        Field(description="The first 200 distinct paths that the run changed."),
    ] = []
    """The first 200 distinct paths that the run changed."""

    modified_file_count: Annotated[
        Count,
        Field(
            description="Successful tool calls that changed a file. It need not equal the length of the list."
        ),
    ] = 0
    """Successful tool calls that changed a file. It need not equal the length of the list."""

    empty_output: Annotated[
        StrictBool,
        Field(
            description="True if the run stopped with no file changed and no answer, though it could write files."
        ),
    ] = False
    """True if the run stopped with no file changed and no answer, though it could write files."""

    no_output_tools: Annotated[
        StrictBool,
        Field(description="True if none of the agent's tools can write a file."),
    ] = False
    """True if none of the agent's tools can write a file."""

    searches_run: Annotated[Count, Field(description="Searches that the agent made.")] = 0
    """Searches that the agent made."""

    searches_empty: Annotated[Count, Field(description="Searches that found nothing.")] = 0
    """Searches that found nothing."""

    max_iterations_hit: Annotated[
        Count,
        Field(description="The number of times that a stage reached its turn limit."),
    ] = 0
    """The number of times that a stage reached its turn limit."""

    gates_forced: Annotated[
        Count,
        Field(
            description="The number of times that the run advanced despite an unmet exit condition."
        ),
    ] = 0
    """The number of times that the run advanced despite an unmet exit condition."""

    required_regions_abandoned: Annotated[
        Sequence[StrictStr],
        Field(description="Required regions that were never filled."),
    ] = []
    """Required regions that were never filled."""

    workspace_lost: Annotated[
        StrictBool,
        Field(description="True if the working directory disappeared during the run."),
    ] = False
    """True if the working directory disappeared during the run."""

    produced_output: Annotated[
        StrictBool, Field(description="True if the run has submitted an answer.")
    ] = False
    """True if the run has submitted an answer."""

    output_forced: Annotated[
        Count,
        Field(description="The number of times that a stage ended without its required answer."),
    ] = 0
    """The number of times that a stage ended without its required answer."""

    splits_degraded: Annotated[
        Count,
        Field(
            description="The number of fan-outs that proceeded without a valid split of the work."
        ),
    ] = 0
    """The number of fan-outs that proceeded without a valid split of the work."""

    broken_scripts: Annotated[
        Sequence[StrictStr],
        Field(
            description="Scripts of the agent that could not be run.",
            json_schema_extra={"x-omit-when": "empty"},
        ),
    ] = []
    """Scripts of the agent that could not be run."""


class ReadPathGrantCounts(Model):
    """Requests to read outside the working directory."""

    declared: Annotated[
        Count, Field(description="The number of paths that the blueprint requested.")
    ]
    """The number of paths that the blueprint requested."""

    granted: Annotated[Count, Field(description="The number of those paths that were granted.")]
    """The number of those paths that were granted."""


class Artifact(Model):
    """A file submitted with an answer."""

    name: Annotated[StrictStr, Field(description="The name by which the answer refers to it.")]
    """The name by which the answer refers to it."""

    path: Annotated[StrictStr, Field(description="The path at which the agent wrote it.")]
    """The path at which the agent wrote it."""

    mime_type: Annotated[MimeType, Field(description="Its media type.")]
    """Its media type."""

    size: Annotated[Count, Field(description="Its size in bytes.")] = 0
    """Its size in bytes."""

    sha256: Annotated[
        StrictStr,
        Field(
            description="Name of its copy under `blobs/`; empty if there is none.",
            json_schema_extra={"x-omit-when": "empty"},
        ),
    ] = ""
    """Name of its copy under `blobs/`; empty if there is none."""


class ToolApproval(Model):
    """A person must allow or deny a tool call."""

    reason: Annotated[
        Literal["tool_approval"],
        Field(
            description="The discriminator.",
            json_schema_extra={"x-default-only-in": "constructor"},
        ),
    ] = "tool_approval"
    """The discriminator."""


class UserPrompt(Model):
    """The agent asked a person a question."""

    reason: Annotated[
        Literal["user_prompt"],
        Field(
            description="The discriminator.",
            json_schema_extra={"x-default-only-in": "constructor"},
        ),
    ] = "user_prompt"
    """The discriminator."""


class TaintGate(Model):
    """A person must decide whether sensitive data may leave through a tool."""

    reason: Annotated[
        Literal["taint_gate"],
        Field(
            description="The discriminator.",
            json_schema_extra={"x-default-only-in": "constructor"},
        ),
    ] = "taint_gate"
    """The discriminator."""


class InteractionPoint(Model):
    """The blueprint stops here for a person to review the work."""

    reason: Annotated[
        Literal["interaction_point"],
        Field(
            description="The discriminator.",
            json_schema_extra={"x-default-only-in": "constructor"},
        ),
    ] = "interaction_point"
    """The discriminator."""


class FanOutWorkers(Model):
    """Parallel workers of this stage are still running. No person is needed."""

    reason: Annotated[
        Literal["fan_out_workers"],
        Field(
            description="The discriminator.",
            json_schema_extra={"x-default-only-in": "constructor"},
        ),
    ] = "fan_out_workers"
    """The discriminator."""

    outstanding: Annotated[Count, Field(description="Workers that have not finished.")]
    """Workers that have not finished."""


class Children(Model):
    """Sub-agents are still running. No person is needed."""

    reason: Annotated[
        Literal["children"],
        Field(
            description="The discriminator.",
            json_schema_extra={"x-default-only-in": "constructor"},
        ),
    ] = "children"
    """The discriminator."""

    outstanding: Annotated[Count, Field(description="Sub-agents that have not finished.")]
    """Sub-agents that have not finished."""


class UnknownWaitReason(Model):
    """A wait reason from a newer writer. Its other keys are preserved."""

    reason: Annotated[
        StrictStr,
        Field(
            description="Any value except the declared ones.",
            json_schema_extra={
                "not": {
                    "enum": [
                        "tool_approval",
                        "user_prompt",
                        "taint_gate",
                        "interaction_point",
                        "fan_out_workers",
                        "children",
                        "needs_setup",
                    ]
                }
            },
        ),
    ]
    """Any value except the declared ones."""


class SetupBlocker(OpenEnum):
    """The kind of provider error that paused a run. Newer writers may add values."""

    PROVIDER_MISSING = "provider_missing"
    CREDITS_EXHAUSTED = "credits_exhausted"
    AUTH_FAILED = "auth_failed"
    FORBIDDEN = "forbidden"
    PROVIDERS_UNAVAILABLE = "providers_unavailable"
    PROVIDER_UNREACHABLE = "provider_unreachable"
    PROVIDER_TIMED_OUT = "provider_timed_out"
    PROVIDER_FAILED = "provider_failed"


class OnValidatorError(StrEnum):
    """
    Whether an answer is rejected or accepted when its validator fails to run.
    """

    REJECT = "reject"
    ACCEPT = "accept"


class ArtifactSpec(Model):
    """A file that the caller expects with the answer."""

    name: Annotated[StrictStr, Field(description="The name under which to submit it.")]
    """The name under which to submit it."""

    type: Annotated[StrictStr, Field(description="Its media type, or a pattern such as `image/*`.")]
    """Its media type, or a pattern such as `image/*`."""

    required: Annotated[
        StrictBool, Field(description="True if the answer is incomplete without it.")
    ] = False
    """True if the answer is incomplete without it."""

    description: Annotated[
        StrictStr | None,
        Field(
            description="A description of the expected content.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A description of the expected content."""


class FinalOutputDescriptor(Model):
    """The metadata of a run's answer, without its text."""

    format: Annotated[
        StrictStr | None,
        Field(
            description="The answer's format, such as `markdown` or `json`.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The answer's format, such as `markdown` or `json`."""

    stage: Annotated[StrictStr, Field(description="The stage that submitted it.")]
    """The stage that submitted it."""

    submitted_at: Annotated[UnixTime, Field(description="When it was submitted.")]
    """When it was submitted."""

    bytes: Annotated[Count, Field(description="Size of the file `final_output`.")] = 0
    """Size of the file `final_output`."""

    truncated: Annotated[
        StrictBool, Field(description="True if the answer was truncated to 256 KiB.")
    ] = False
    """True if the answer was truncated to 256 KiB."""

    artifacts: Annotated[
        Sequence[Artifact | StrictStr],
        Field(
            description="Files submitted with the answer. Releases before 0.6 store only paths.",
            json_schema_extra={"x-omit-when": "empty"},
            validate_default=True,
        ),
    ] = []
    """Files submitted with the answer. Releases before 0.6 store only paths."""


class NeedsSetup(Model):
    """A person must fix the provider configuration before the run can continue."""

    reason: Annotated[
        Literal["needs_setup"],
        Field(
            description="The discriminator.",
            json_schema_extra={"x-default-only-in": "constructor"},
        ),
    ] = "needs_setup"
    """The discriminator."""

    blocker: Annotated[SetupBlocker, Field(description="The kind of configuration error.")]
    """The kind of configuration error."""

    remedy: Annotated[StrictStr, Field(description="How to fix the error, for display.")]
    """How to fix the error, for display."""


class OutputSpec(Model):
    """A caller's requirements for the answer."""

    format: Annotated[
        StrictStr | None,
        Field(
            description="The format to answer in, such as `json`.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The format to answer in, such as `json`."""

    instructions: Annotated[
        StrictStr | None,
        Field(
            description="Guidance for the model on writing the answer.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Guidance for the model on writing the answer."""

    example: Annotated[
        StrictStr | None,
        Field(
            description="A sample of a good answer.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A sample of a good answer."""

    schema_: Annotated[
        JsonValue,
        Field(
            alias="schema",
            description="A JSON Schema that the answer must satisfy.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A JSON Schema that the answer must satisfy."""

    validator: Annotated[
        StrictStr | None,
        Field(
            description="A script that checks the answer.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A script that checks the answer."""

    on_validator_error: Annotated[
        OnValidatorError | None,
        Field(
            description="What happens to the answer if that script itself fails.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """What happens to the answer if that script itself fails."""

    overwrite_artifacts: Annotated[
        StrictBool | None,
        Field(
            description="Whether an artifact may replace an existing file; null selects the host's default.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Whether an artifact may replace an existing file; null selects the host's default."""

    artifacts: Annotated[
        Sequence[ArtifactSpec],
        Field(
            description="Files that are expected with the answer.",
            json_schema_extra={"x-omit-when": "empty"},
            validate_default=True,
        ),
    ] = []
    """Files that are expected with the answer."""


KnownWaitReason = TypeAliasType(
    "KnownWaitReason",
    Annotated[
        ToolApproval
        | UserPrompt
        | TaintGate
        | InteractionPoint
        | FanOutWorkers
        | Children
        | NeedsSetup,
        Field(discriminator="reason"),
    ],
)


WaitReason = TypeAliasType(
    "WaitReason",
    Annotated[KnownWaitReason | UnknownWaitReason, Field(union_mode="left_to_right")],
)


class RunMeta(Model):
    """A run's identity, state and usage: the content of `meta.json`."""

    run_id: Annotated[
        StrictStr, Field(description="The run's id, which is also its directory name.")
    ]
    """The run's id, which is also its directory name."""

    agent_name: Annotated[StrictStr, Field(description="Name of the agent that is being run.")]
    """Name of the agent that is being run."""

    agent_path: Annotated[
        StrictStr,
        Field(
            description="Path of the agent's blueprint. A Leviath daemon executes unfinished runs that have one; empty for none."
        ),
    ]
    """Path of the agent's blueprint. A Leviath daemon executes unfinished runs that have one; empty for none."""

    task: Annotated[StrictStr, Field(description="What the agent was asked to do.")]
    """What the agent was asked to do."""

    model: Annotated[
        StrictStr | None,
        Field(description="The first stage's model, as `provider/model`."),
    ] = None
    """The first stage's model, as `provider/model`."""

    stage_models: Annotated[
        Sequence[StageModelUse],
        Field(
            description="Every model that a stage has called, in stage order, each once.",
            json_schema_extra={"x-omit-when": "empty"},
            validate_default=True,
        ),
    ] = []
    """Every model that a stage has called, in stage order, each once."""

    pid: Annotated[
        UInt32,
        Field(description="Always 0. It does not indicate whether the run is alive."),
    ] = 0
    """Always 0. It does not indicate whether the run is alive."""

    status: Annotated[RunStatus, Field(description="The run's lifecycle status.")]
    """The run's lifecycle status."""

    current_stage: Annotated[
        StrictStr,
        Field(description="Name of the stage that the run is in, or ended in."),
    ]
    """Name of the stage that the run is in, or ended in."""

    stage_index: Annotated[
        Count,
        Field(
            description="Index of the current stage, from 0. It decreases when a run returns to an earlier stage."
        ),
    ]
    """Index of the current stage, from 0. It decreases when a run returns to an earlier stage."""

    num_stages: Annotated[Count, Field(description="The number of stages that the agent defines.")]
    """The number of stages that the agent defines."""

    iteration: Annotated[Count, Field(description="The number of model turns so far.")]
    """The number of model turns so far."""

    prompt_tokens: Annotated[
        Count,
        Field(description="Input tokens of the run, excluding cache reads and cache writes."),
    ]
    """Input tokens of the run, excluding cache reads and cache writes."""

    completion_tokens: Annotated[Count, Field(description="Output tokens of the run.")]
    """Output tokens of the run."""

    cached_tokens: Annotated[
        Count, Field(description="Input tokens read from a provider's prompt cache.")
    ] = 0
    """Input tokens read from a provider's prompt cache."""

    cache_write_tokens: Annotated[
        Count, Field(description="Input tokens written to a provider's prompt cache.")
    ] = 0
    """Input tokens written to a provider's prompt cache."""

    tool_calls: Annotated[
        Count, Field(description="The number of tool calls that models have requested.")
    ] = 0
    """The number of tool calls that models have requested."""

    cost_usd: Annotated[
        Usd | None, Field(description="The run's cost. Null means unknown, not free.")
    ] = None
    """The run's cost. Null means unknown, not free."""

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

    workdir: Annotated[
        StrictStr, Field(description="The directory in which the agent's tools work.")
    ]
    """The directory in which the agent's tools work."""

    started_at: Annotated[UnixTime, Field(description="When the run began.")]
    """When the run began."""

    updated_at: Annotated[
        UnixTime,
        Field(
            description="When this snapshot was taken. Heartbeats also update it, so it does not indicate progress."
        ),
    ]
    """When this snapshot was taken. Heartbeats also update it, so it does not indicate progress."""

    last_progress_at: Annotated[
        UnixTime | None,
        Field(description="When the iteration, stage or status last changed."),
    ] = None
    """When the iteration, stage or status last changed."""

    active: Annotated[
        ActiveClock | None,
        Field(description="The run's working time; null if the writer recorded no clock."),
    ] = None
    """The run's working time; null if the writer recorded no clock."""

    error: Annotated[
        StrictStr | None,
        Field(description="Why the run failed, when the status is `error`."),
    ] = None
    """Why the run failed, when the status is `error`."""

    title: Annotated[StrictStr | None, Field(description="A short name for lists.")] = None
    """A short name for lists."""

    title_error: Annotated[StrictStr | None, Field(description="Why title generation failed.")] = (
        None
    )
    """Why title generation failed."""

    metadata: Annotated[
        Mapping[str, StrictStr],
        Field(description="Labels that the caller attached, such as a ticket number."),
    ] = {}
    """Labels that the caller attached, such as a ticket number."""

    callback_url: Annotated[
        CallbackUrl | None,
        Field(
            description="The webhook to call when the run ends. Only `dump_meta` writes the full URL. Other dumps redact it to `hidden:` plus its scheme and host, which cannot be saved."
        ),
    ] = None
    """The webhook to call when the run ends. Only `dump_meta` writes the full URL. Other dumps redact it to `hidden:` plus its scheme and host, which cannot be saved."""

    callback_secret: Annotated[
        Secret | None,
        Field(
            description="The key that signs webhook requests. It is stored on disk, and otherwise serialized as null."
        ),
    ] = None
    """The key that signs webhook requests. It is stored on disk, and otherwise serialized as null."""

    parent_run_id: Annotated[
        StrictStr | None,
        Field(description="The run that started this one; null for a top-level run."),
    ] = None
    """The run that started this one; null for a top-level run."""

    children: Annotated[
        Sequence[StrictStr], Field(description="Ids of the runs that this one started.")
    ] = []
    """Ids of the runs that this one started."""

    depth: Annotated[Count, Field(description="The number of the run's ancestors.")] = 0
    """The number of the run's ancestors."""

    max_child_depth: Annotated[
        Count, Field(description="The maximum depth of the tree of sub-agents.")
    ] = 0
    """The maximum depth of the tree of sub-agents."""

    flags: Annotated[
        RunFlags,
        Field(
            description="Counters and flags that describe the run's outcome.",
            validate_default=True,
        ),
    ] = cast("RunFlags", {})
    """Counters and flags that describe the run's outcome."""

    yolo: Annotated[
        StrictBool,
        Field(
            description="True if the run was launched unattended, so that tool calls need no approval."
        ),
    ] = False
    """True if the run was launched unattended, so that tool calls need no approval."""

    yolo_profile: Annotated[
        StrictStr | None,
        Field(
            description="The named set of permissions for an unattended run.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The named set of permissions for an unattended run."""

    read_paths: Annotated[
        ReadPathGrantCounts | None,
        Field(
            description="The requested and granted read access outside `workdir`.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The requested and granted read access outside `workdir`."""

    final_output: Annotated[
        FinalOutputDescriptor | None,
        Field(
            description="Describes the answer, once there is one. Its text is in the file `final_output`.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Describes the answer, once there is one. Its text is in the file `final_output`."""

    waiting_on: Annotated[
        WaitReason | None,
        Field(
            description="What a waiting or paused run is blocked on.",
            json_schema_extra={"x-omit-when": "null"},
            union_mode="left_to_right",
        ),
    ] = None
    """What a waiting or paused run is blocked on."""

    output_request: Annotated[
        OutputSpec | None,
        Field(
            description="The caller's required format for the answer.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The caller's required format for the answer."""

    model_override: Annotated[
        StrictStr | None,
        Field(
            description="The model that the caller specified, if any. It is independent of `model`.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The model that the caller specified, if any. It is independent of `model`."""

    blueprint_digest: Annotated[
        StrictStr | None,
        Field(
            description="SHA-256 of the blueprint that the run started from, in hex.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """SHA-256 of the blueprint that the run started from, in hex."""

    manual_tokens_priced: Annotated[
        StrictBool | None,
        Field(
            description="Written by this library only, for a host that assigns its totals itself. True once the host has set a price. False if the cost is unknown only because it has not. Leviath ignores the key.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Written by this library only, for a host that assigns its totals itself. True once the host has set a price. False if the cost is unknown only because it has not. Leviath ignores the key."""
