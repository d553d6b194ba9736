"""The interface between the shared provider code and one model API."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from pydantic_core import to_json

from leviath_persistence.models.generated import RegionEntrySnapshot, SerializedToolCall
from leviath_persistence.providers.json_values import Json, JsonPath
from leviath_persistence.providers.media import Content, MediaLimits


class CallKeys(NamedTuple):
    """The JSON paths of the fields of a tool call."""

    id: JsonPath
    name: JsonPath
    arguments: JsonPath
    is_json_text: bool = False
    is_free_text: bool = False
    signature: JsonPath = ()
    """The path of the call's signature, if it has one that Leviath's providers also send."""


@dataclass(slots=True)
class ToolUse:
    """A tool call and its result, as input for a request."""

    id: str
    """An id that the API accepts, and that is unique in the request."""
    name: str
    call: SerializedToolCall
    result: Content
    is_error: bool
    signature: str | None = None
    """The signature to send if the turn is not sent verbatim."""
    sent_call: Json | None = None
    """The call's JSON in the request, if the turn is sent verbatim."""

    @property
    def arguments(self) -> Json:
        """The arguments as an object. Servers reject any other type, even in old calls."""
        raw_arguments = self.call.arguments
        if isinstance(raw_arguments, dict):
            return raw_arguments
        is_blank = raw_arguments is None or (
            isinstance(raw_arguments, str) and not raw_arguments.strip()
        )
        return {} if is_blank else {"arguments": raw_arguments}

    @property
    def arguments_text(self) -> str:
        return to_json(self.arguments).decode()


class Turn(NamedTuple):
    """One model reply, with its tool calls and results."""

    entry: RegionEntrySnapshot
    uses: list[ToolUse | None]
    """One item for each of the entry's calls. A call without a result is None, and is omitted."""


def sanitize_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


class Api(ABC):
    name: str
    provider: str
    """The provider's name in the ledger."""
    limits: MediaLimits
    must_end_with_user = False

    @abstractmethod
    def normalize_call_id(self, call_id: str, is_own: bool) -> str:
        """Return an id that the API accepts, or "" if a new one must be generated."""

    @abstractmethod
    def get_call_keys(self, call: Json) -> CallKeys: ...

    @abstractmethod
    def build_user_messages(self, content: Content) -> list[Json]: ...

    @abstractmethod
    def build_neutral_turn(self, text: str, uses: list[ToolUse]) -> list[Json]:
        """Build a turn from only its text and tool calls."""

    @abstractmethod
    def build_verbatim_turn(self, reply: Json, turn: Turn) -> list[Json] | None:
        """Build the messages that replay `reply`, or None if the API would reject them."""

    @abstractmethod
    def build_tool_results(self, uses: list[ToolUse]) -> list[Json]: ...
