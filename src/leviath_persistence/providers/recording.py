"""Recording of a reply: its text and calls become an entry, and the rest a reply template."""

import re
from collections.abc import Mapping
from typing import Any, cast

from pydantic import BaseModel
from pydantic_core import to_json

from leviath_persistence.core.agent import CONVERSATION, Agent, append_entry
from leviath_persistence.core.text import AssistantEntry, create_entry
from leviath_persistence.core.tool_calls import parse_tool_call
from leviath_persistence.core.usage import TokenCounts
from leviath_persistence.errors import PersistenceError
from leviath_persistence.models.generated import (
    AssistantTurn,
    KeptReply,
    RegionEntrySnapshot,
    SerializedToolCall,
)
from leviath_persistence.models.verbatim_arguments import PLACEHOLDER
from leviath_persistence.providers.api import Api, Turn
from leviath_persistence.providers.json_values import (
    Json,
    JsonPath,
    drop_signed_thinking,
    get_at_path,
    make_mutable_copy,
    normalize_reply,
    reject_reply,
    set_at_path,
    to_plain_data,
)
from leviath_persistence.providers.reply_templates import (
    JSON_STYLES,
    ReplyTemplate,
    fill_placeholders,
)
from leviath_persistence.providers.requests import (
    INCOMPLETE,
    PAUSE_TURN,
    build_request,
    get_incomplete_reason,
)
from leviath_persistence.providers.usage import get_reported_cost

Response = BaseModel | Mapping[str, Any]
"""An SDK response object, or the equivalent plain data."""

REFUSAL = "refusal"
"""The key in an entry's `metadata` that marks a refusal."""

# An allowlist, because servers keep adding failure reasons. It is shared by all APIs, because
# gateways pass values between them. Case and punctuation are ignored.
_SUCCESSFUL_STOP_REASONS = frozenset({
    *("stop", "stopped", "stopsequence", "stopstring", "stoptoken", "stopword"),
    *("eos", "eostoken", "eog", "eom", "eot", "endofsequence", "endoftext", "endofturn"),
    *("end", "endturn", "complete", "completed", "done", "finish", "finished", "normal", "success"),
    *("toolcall", "toolcalls", "tooluse", "functioncall", "functioncalls"),
    REFUSAL,
})  # fmt: skip


class IncompleteReply(PersistenceError):
    """The model's reply is incomplete or invalid. The call and the turn have been recorded."""

    def __init__(self, turn: RegionEntrySnapshot, reason: str) -> None:
        super().__init__(turn, reason)
        self.turn = turn
        """The recorded entry, with the partial text and no tool calls."""
        self.reason = reason
        """The API's stop reason, such as `length` or `pause_turn`."""

    def __str__(self) -> str:
        return f"the model's reply is incomplete: {self.reason!r}"


def is_successful_stop(stop_reason: object) -> bool:
    return (
        stop_reason == ""
        or re.sub(r"[\s_-]", "", str(stop_reason).lower()) in _SUCCESSFUL_STOP_REASONS
    )


class Reply:
    """A reply that is being split into an entry and a template. The template remains in `data`."""

    def __init__(self, api: Api, response: Response) -> None:
        self.data = to_plain_data(response)
        self.metadata: Json = {}
        """The `metadata` of the entry."""
        self._api = api
        self._text = ""
        self._separator = ""
        self._text_locations: list[JsonPath] = []
        self._calls: list[SerializedToolCall] = []
        self._call_paths: list[JsonPath] = []

    def record_stop_reason(self, container: Json, key: str) -> None:
        stop_reason = container.get(key, "")
        if stop_reason is None:  # It is null until a stream ends.
            self.metadata[INCOMPLETE] = "unfinished"
        elif not is_successful_stop(stop_reason):
            self.metadata[INCOMPLETE] = str(stop_reason)

    def separate_texts(self, separator: str = "\n\n") -> None:
        """Insert `separator` before the next extracted text."""
        self._separator = max(self._separator, separator, key=len)

    def extract_text(self, *path: str | int) -> None:
        """Append the text at `path`, if any, to the entry's text, and leave a placeholder."""
        try:
            text = get_at_path(self.data, path)
        except (LookupError, TypeError):
            return
        if not isinstance(text, str) or not text:
            return
        if self._text:
            self._text += self._separator
        self._separator = ""
        start = len(self._text)
        self._text += text
        self._text_locations.append((start, len(self._text), *path))
        set_at_path(self.data, path, PLACEHOLDER)

    def extract_call(self, iteration: int, *path: str | int) -> None:
        """Extract the call at `path`, unless `metadata` marks a refused or incomplete reply."""
        self._call_paths.append(path)
        if INCOMPLETE in self.metadata or REFUSAL in self.metadata:
            return
        try:
            call = get_at_path(self.data, path)
            keys = self._api.get_call_keys(call)
            call_id = _get_optional_value(call, keys.id)
            name = _get_optional_value(call, keys.name)
            raw_arguments = _get_optional_value(call, keys.arguments)
        except (LookupError, TypeError, AttributeError):
            reject_reply(path, "expected a tool call")

        # Some local servers omit the id, or return already parsed arguments.
        call_id = str(call_id or f"call_{iteration}_{len(self._calls)}")
        is_text = isinstance(raw_arguments, str) and (keys.is_json_text or keys.is_free_text)
        text = (
            raw_arguments
            if is_text
            else _encode_json({} if raw_arguments is None else raw_arguments, path).decode()
        )
        signature = get_at_path(call, keys.signature) if keys.signature else None
        tool_call = parse_tool_call(call_id, name or "", text, signature)
        if is_text and (keys.is_free_text or isinstance(tool_call.arguments, str)):
            tool_call = tool_call.model_copy(
                update={"arguments": raw_arguments}
            )  # Store the text verbatim.
        self._calls.append(tool_call)

        set_at_path(call, keys.id, PLACEHOLDER)
        set_at_path(call, keys.name, PLACEHOLDER)
        set_at_path(
            call,
            keys.arguments,
            _detect_json_style(tool_call.arguments, raw_arguments) if is_text else PLACEHOLDER,
        )
        if keys.signature:
            set_at_path(call, keys.signature, PLACEHOLDER)

    def record(
        self, agent: Agent, usage: TokenCounts, now_secs: int | None, cost_usd: float | None
    ) -> AssistantEntry:
        # Create the entry first, so that an invalid reply leaves the agent unchanged.
        entry = create_entry(
            self._text,
            AssistantTurn(tool_calls=self._calls),
            reasoning=self._encode_template(agent),
            metadata=self.metadata or None,
        )
        reported_usd = get_reported_cost(self.data.get("usage")) if cost_usd is None else None
        agent.record_call(
            now_secs,
            self._api.provider,
            self.data["model"],
            **usage._asdict(),
            cost_usd=cost_usd if reported_usd is None else reported_usd,
            cost_reported=reported_usd is not None,
        )
        append_entry(agent, CONVERSATION, entry)
        agent.window.last_request = None
        if INCOMPLETE in self.metadata:
            raise IncompleteReply(entry, self.metadata[INCOMPLETE])
        return cast(AssistantEntry, entry)

    def _encode_template(self, agent: Agent) -> str:
        model = self.data["model"]
        remaining = normalize_reply(self.data)
        last_request = agent.window.last_request
        if last_request is not None and last_request.api != self._api.name:
            last_request = None
        checksum = None
        if b'thinking"' in _encode_json(remaining, ()) and drop_signed_thinking(
            make_mutable_copy(remaining)
        ):
            checksum = (last_request or build_request(self._api, agent, None, model)).checksum
        entries = agent.window.region(CONVERSATION).entries
        layout = KeptReply(
            api=self._api.name,
            model=model,
            asked_model=last_request.model if last_request else None,
            texts=self._text_locations,
            calls=self._call_paths,
            request_checksum=checksum,
            continues=bool(entries) and get_incomplete_reason(entries[-1]) == PAUSE_TURN,
        )
        keys = layout.model_dump()
        if self._is_plain(layout, remaining):
            keys["is_plain"] = True
        return to_json(keys | {"reply": remaining}).decode()

    def _is_plain(self, layout: KeptReply, reply: Json) -> bool:
        """Return whether replaying the template gives the same messages as the text alone."""
        if self.metadata or layout.calls or layout.continues or layout.request_checksum is not None:
            return False
        template = ReplyTemplate(layout, make_mutable_copy(reply))
        turn = Turn(create_entry(self._text, AssistantTurn(tool_calls=())), [])
        if len(layout.texts) != 1 or not fill_placeholders(template, turn, self._api):
            return False
        verbatim_messages = self._api.build_verbatim_turn(template.reply, turn)
        return verbatim_messages == self._api.build_neutral_turn(self._text, [])


def _get_optional_value(call: Json, path: JsonPath) -> Any:
    return get_at_path(call, path[:-1]).get(path[-1])


def _detect_json_style(arguments: object, text: str) -> int | str:
    """Return the index of the JSON style that reproduces `text`, or else `text` itself."""
    if not isinstance(arguments, dict):
        return PLACEHOLDER
    for item_index, encode in enumerate(JSON_STYLES):
        if encode(arguments) == text:
            return item_index
    return text


def _encode_json(value: object, path: JsonPath) -> bytes:
    try:
        return to_json(value)
    except ValueError:
        pass
    reject_reply(path, "contains a lone surrogate, or another value that is not JSON serializable")
