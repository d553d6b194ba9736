# Generated from schemas/ by `make`. Do not edit.

from typing import Annotated, Literal, cast

from pydantic import StrictBool, StrictStr

from leviath_persistence.models.base import Model
from leviath_persistence.models.entry import EntryModel
from leviath_persistence.models.enums import StrEnum
from leviath_persistence.models.fields import Field, TypeAliasType
from leviath_persistence.models.frozen import JsonValue, Sequence

from .common_schema import Count, MimeType, UInt32


class Text(Model):
    """Content outside the dialogue, such as the task or a note."""

    type: Annotated[
        Literal["Text"],
        Field(
            description="The discriminator.",
            json_schema_extra={"x-default-only-in": "constructor"},
        ),
    ] = "Text"
    """The discriminator."""


class UserMessage(Model):
    """A user's message."""

    type: Annotated[
        Literal["UserMessage"],
        Field(
            description="The discriminator.",
            json_schema_extra={"x-default-only-in": "constructor"},
        ),
    ] = "UserMessage"
    """The discriminator."""


class ToolResult(Model):
    """The result of a tool call."""

    type: Annotated[
        Literal["ToolResult"],
        Field(
            description="The discriminator.",
            json_schema_extra={"x-default-only-in": "constructor"},
        ),
    ] = "ToolResult"
    """The discriminator."""

    tool_call_id: Annotated[StrictStr, Field(description="The `id` of the corresponding call.")]
    """The `id` of the corresponding call."""

    tool_name: Annotated[StrictStr, Field(description="The tool that ran.")]
    """The tool that ran."""

    is_error: Annotated[
        StrictBool, Field(description="True if the result was flagged as a failure.")
    ]
    """True if the result was flagged as a failure."""


class SerializedToolCall(Model):
    """A model's request to run a tool."""

    id: Annotated[StrictStr, Field(description="Pairs the call with its result.")]
    """Pairs the call with its result."""

    name: Annotated[StrictStr, Field(description="The tool to run.")]
    """The tool to run."""

    arguments: Annotated[
        JsonValue,
        Field(description="The tool's input: any JSON value, including null."),
    ]
    """The tool's input: any JSON value, including null."""

    thought_signature: Annotated[
        StrictStr | None,
        Field(
            description="An opaque token that the provider requires when this call is sent again.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """An opaque token that the provider requires when this call is sent again."""


class TaintLevel(StrEnum):
    """
    Sensitivity levels, from lowest to highest.
    """

    PUBLIC = "Public"
    INTERNAL = "Internal"
    PRIVATE = "Private"


class Delivery(StrEnum):
    """
    Whether a part is sent to the model as media, as text, or as its stand-in.
    """

    NATIVE = "native"
    TEXT = "text"
    STAND_IN = "stand_in"


class BlobRef(Model):
    """A reference to a file in the run's `blobs/` directory."""

    sha256: Annotated[
        StrictStr,
        Field(description="SHA-256 of the bytes in hex, which is the file's name."),
    ]
    """SHA-256 of the bytes in hex, which is the file's name."""

    mime_type: Annotated[MimeType, Field(description="The media type of the bytes.")]
    """The media type of the bytes."""

    size: Annotated[Count, Field(description="The size in bytes.")]
    """The size in bytes."""

    width: Annotated[
        UInt32 | None,
        Field(
            description="Width in pixels of an image or video.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Width in pixels of an image or video."""

    height: Annotated[
        UInt32 | None,
        Field(
            description="Height in pixels of an image or video.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Height in pixels of an image or video."""

    duration_ms: Annotated[
        Count | None,
        Field(
            description="Duration of audio or video in milliseconds.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Duration of audio or video in milliseconds."""

    tokens: Annotated[Count, Field(description="Estimated tokens when it is sent to a model.")] = 0
    """Estimated tokens when it is sent to a model."""

    stand_in: Annotated[
        StrictStr, Field(description="Text to use where the bytes cannot be shown.")
    ] = ""
    """Text to use where the bytes cannot be shown."""


class AssistantTurn(Model):
    """A model's reply."""

    type: Annotated[
        Literal["AssistantTurn"],
        Field(
            description="The discriminator.",
            json_schema_extra={"x-default-only-in": "constructor"},
        ),
    ] = "AssistantTurn"
    """The discriminator."""

    tool_calls: Annotated[
        Sequence[SerializedToolCall],
        Field(description="The requested tool calls; may be empty."),
    ]
    """The requested tool calls; may be empty."""


class Part(Model):
    """One part of an entry that mixes text and media."""

    mime_type: Annotated[MimeType, Field(description="The part's media type.")]
    """The part's media type."""

    body: Annotated[
        BlobRef | StrictStr,
        Field(
            description="Inline text, or a reference to a blob.",
            union_mode="left_to_right",
        ),
    ]
    """Inline text, or a reference to a blob."""

    name: Annotated[
        StrictStr | None,
        Field(
            description="A file name for display.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A file name for display."""

    deliver: Annotated[
        Delivery | None,
        Field(
            description="How the part is sent to the model; null selects the host's default.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """How the part is sent to the model; null selects the host's default."""


EntryKind = TypeAliasType(
    "EntryKind",
    Annotated[Text | UserMessage | AssistantTurn | ToolResult, Field(discriminator="type")],
)


class RegionEntrySnapshot(EntryModel):
    """One message, tool result or note in a region."""

    content: Annotated[
        StrictStr | Sequence[Part],
        Field(
            description="Plain text or, since 0.6, a list of text and media parts.",
            union_mode="left_to_right",
        ),
    ]
    """Plain text or, since 0.6, a list of text and media parts."""

    tokens: Annotated[Count, Field(description="The entry's size in tokens.")]
    """The entry's size in tokens."""

    kind: Annotated[
        EntryKind,
        Field(description="The entry's role in the conversation.", validate_default=True),
    ] = cast("EntryKind", {"type": "Text"})
    """The entry's role in the conversation."""

    metadata: Annotated[
        JsonValue,
        Field(
            description="Arbitrary JSON stored with the entry, such as a checklist item's state.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Arbitrary JSON stored with the entry, such as a checklist item's state."""

    key: Annotated[
        StrictStr | None,
        Field(
            description="The entry's key in a `hashmap` region.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The entry's key in a `hashmap` region."""

    taint: Annotated[
        TaintLevel,
        Field(
            description="The content's sensitivity, which determines the tools that may transmit it."
        ),
    ] = TaintLevel.INTERNAL
    """The content's sensitivity, which determines the tools that may transmit it."""

    reasoning: Annotated[
        StrictStr | None,
        Field(
            description="An opaque token that the provider requires when this turn is sent again.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """An opaque token that the provider requires when this turn is sent again."""


class RegionSnapshot(Model):
    """A named section of the window, with its own token budget."""

    name: Annotated[
        StrictStr,
        Field(description="The name by which Leviath matches it to the blueprint on resume."),
    ]
    """The name by which Leviath matches it to the blueprint on resume."""

    kind: Annotated[
        StrictStr,
        Field(
            description="The eviction policy, as free text. Leviath uses `pinned`, `temporary`, `clearable`, `sliding_window`, `compacting`, `compact_history`, `hashmap`, `checklist` and `custom`. Up to 0.4.0, `sliding_window` and `compact_history` were named `sliding` and `history`."
        ),
    ]
    """The eviction policy, as free text. Leviath uses `pinned`, `temporary`, `clearable`, `sliding_window`, `compacting`, `compact_history`, `hashmap`, `checklist` and `custom`. Up to 0.4.0, `sliding_window` and `compact_history` were named `sliding` and `history`."""

    current_tokens: Annotated[Count, Field(description="Sum of `tokens` over the entries.")]
    """Sum of `tokens` over the entries."""

    max_tokens: Annotated[Count, Field(description="The region's token budget.")]
    """The region's token budget."""

    entries: Annotated[
        Sequence[RegionEntrySnapshot],
        Field(
            description="The region's entries, oldest first.",
            json_schema_extra={"x-omit-when": "empty"},
            validate_default=True,
        ),
    ] = []
    """The region's entries, oldest first."""

    description: Annotated[
        StrictStr | None,
        Field(
            description="The region's purpose.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The region's purpose."""


class ContextSnapshot(Model):
    """An agent's context window: the content of `context.json`."""

    stage_name: Annotated[
        StrictStr,
        Field(description="The run's current stage. Leviath resumes at this name."),
    ]
    """The run's current stage. Leviath resumes at this name."""

    total_tokens: Annotated[Count, Field(description="Sum of `current_tokens` over the regions.")]
    """Sum of `current_tokens` over the regions."""

    max_tokens: Annotated[Count, Field(description="The token budget of the whole window.")]
    """The token budget of the whole window."""

    regions: Annotated[
        Sequence[RegionSnapshot], Field(description="The window's regions, in order.")
    ]
    """The window's regions, in order."""
