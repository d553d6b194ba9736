"""Construction of a request, and selection of the form of each turn.

The model that produced a turn receives it verbatim; any other model receives only its text and
calls. Signed thinking is bound to the preceding messages, so it is sent only while their checksum
equals the one that `record` stored.
"""

from collections.abc import Mapping
from zlib import crc32

from pydantic_core import to_json

from leviath_persistence.core.agent import Agent
from leviath_persistence.core.text import entry_text
from leviath_persistence.core.window import LastRequest
from leviath_persistence.models.generated import KeptReply, RegionEntrySnapshot
from leviath_persistence.providers.api import Api, Turn
from leviath_persistence.providers.json_values import Json, drop_signed_thinking
from leviath_persistence.providers.media import Content, Media, replace_unread_files
from leviath_persistence.providers.model_names import TargetModel
from leviath_persistence.providers.neutral_request import build_neutral_request
from leviath_persistence.providers.reply_templates import (
    ReplyTemplate,
    TemplateParser,
    fill_placeholders,
)
from leviath_persistence.store_base.store import Store

INCOMPLETE = "incomplete"
"""The key in an entry's `metadata` that holds the stop reason of an incomplete reply."""

PAUSE_TURN = "pause_turn"
_CONTINUABLE_STOP_REASONS = PAUSE_TURN, "compaction"
"""After these stop reasons, the model continues its turn when the turn is sent again."""

_NO_SIGNATURE = "skip_thought_signature_validator"
"""Google's documented signature for a call that Gemini did not produce."""


def get_incomplete_reason(entry: RegionEntrySnapshot) -> object:
    return entry.metadata.get(INCOMPLETE) if isinstance(entry.metadata, dict) else None


class Request:
    """A request under construction."""

    def __init__(self, api: Api, system: str, has_every_turn: bool) -> None:
        self.system = system
        self.messages: list[Json] = []
        self.checksum = crc32(to_json([api.name, system]))
        """The running checksum of the system text and the messages."""
        self._api = api
        self._has_every_turn = has_every_turn
        self._call_ids: set[str] = set()
        self._ends_with_assistant = False

    def add_user_message(self, content: Content) -> None:
        self._append_messages(self._api.build_user_messages(replace_unread_files(content)))
        self._ends_with_assistant = False

    def ensure_user_message_last(self) -> None:
        if self._ends_with_assistant and self._api.must_end_with_user:
            self.add_user_message(["Continue."])

    def add_turn(self, turn: Turn, template: ReplyTemplate | None) -> None:
        """Append `turn`. `template` is None unless the turn may be sent verbatim."""
        uses = [use for use in turn.uses if use]
        text = entry_text(turn.entry)
        if not text.strip():
            text = ""
        if not (template or uses or text):
            return
        self.ensure_user_message_last()
        for use in uses:
            use.id = self._allocate_call_id(
                self._api.normalize_call_id(use.id, is_own=template is not None)
            )
            use.result = replace_unread_files(use.result)

        messages = None
        if template and not template.layout.is_plain:
            messages = self._build_verbatim_messages(turn, template)
        is_paused = (
            messages is not None and get_incomplete_reason(turn.entry) in _CONTINUABLE_STOP_REASONS
        )
        if messages is None:
            for use in uses:
                use.sent_call = None
            messages = self._api.build_neutral_turn(text, uses)
        results = self._api.build_tool_results(uses) if uses else []
        self._append_messages(messages + results)
        if messages:
            self._ends_with_assistant = not uses and not is_paused

    def _build_verbatim_messages(self, turn: Turn, template: ReplyTemplate) -> list[Json] | None:
        if not fill_placeholders(template, turn, self._api):
            return None
        if not self._is_thinking_still_valid(template.layout):
            drop_signed_thinking(template.reply)
        return self._api.build_verbatim_turn(template.reply, turn)

    def _is_thinking_still_valid(self, layout: KeptReply) -> bool:
        if layout.request_checksum is not None:
            return layout.request_checksum == self.checksum
        # Version 0.2.0 stored neither a model nor a checksum, so only trimming can be detected.
        return bool(layout.model) or self._has_every_turn

    def _append_messages(self, messages: list[Json]) -> None:
        self.messages += messages
        if messages:
            self.checksum = crc32(to_json(messages), self.checksum)

    def _allocate_call_id(self, call_id: str) -> str:
        """Return a unique id. Some servers number each turn's calls from 0, which others reject."""
        number = len(self._call_ids)
        while not call_id or call_id in self._call_ids:
            call_id = f"call_number_{number}"
            number += 1
        self._call_ids.add(call_id)
        return call_id


def build_request(api: Api, agent: Agent, store: Store | None, model: str | None) -> Request:
    media = Media(store, agent.metadata.run_id, api.limits)
    system, messages = build_neutral_request(agent, media)
    media.read_files()

    # These dicts are keyed by message index.
    turns = {
        message_index: message
        for message_index, message in enumerate(messages)
        if isinstance(message, Turn)
    }
    parser = TemplateParser(api)
    optional_templates = {
        message_index: parser.parse(turn.entry) for message_index, turn in turns.items()
    }
    templates = {
        message_index: reply for message_index, reply in optional_templates.items() if reply
    }
    target_model = TargetModel(
        agent, api.provider, model, [reply.layout for reply in templates.values()]
    )
    own_templates = {
        message_index: reply
        for message_index, reply in templates.items()
        if target_model.is_author_of(reply.layout)
    }
    replayable_templates = _select_replayable(own_templates, turns, len(messages))

    has_signed_other_calls = target_model.may_have_signed_other_calls()
    last_user_index = max(set(range(len(messages))) - turns.keys(), default=-1)
    request = Request(api, system, has_every_turn=len(turns) >= agent.state.iteration)
    for message_index, message in enumerate(messages):
        if isinstance(message, Turn):
            is_own_turn = (
                message_index in own_templates
                if message_index in templates
                else has_signed_other_calls
            )
            must_be_signed = (
                message_index > last_user_index and target_model.requires_signed_calls()
            )
            _choose_signatures(message, is_own_turn, must_be_signed)
            request.add_turn(message, replayable_templates.get(message_index))
        else:
            request.add_user_message(message)
    request.ensure_user_message_last()
    return request


def _choose_signatures(turn: Turn, is_own_turn: bool, must_be_signed: bool) -> None:
    """Set each call's signature, which is valid only for its model. Gemini signs the first call."""
    uses = [use for use in turn.uses if use]
    for use in uses:
        use.signature = use.call.thought_signature if is_own_turn else None
    if must_be_signed and uses and not uses[0].signature:
        for use in uses:
            use.signature = use.signature or _NO_SIGNATURE


def _select_replayable(
    replies: Mapping[int, ReplyTemplate], turns: Mapping[int, Turn], message_count: int
) -> dict[int, ReplyTemplate]:
    """Exclude truncated replies, and either half of a paused turn whose other half is excluded."""
    replayable_templates = {
        message_index: reply
        for message_index, reply in replies.items()
        if get_incomplete_reason(turns[message_index].entry) in (None, *_CONTINUABLE_STOP_REASONS)
    }
    for message_index in reversed(list(replayable_templates)):
        is_first_half = get_incomplete_reason(turns[message_index].entry) == PAUSE_TURN
        if (
            is_first_half
            and message_index + 1 < message_count
            and message_index + 1 not in replayable_templates
        ):
            del replayable_templates[message_index]
    for message_index in list(replayable_templates):
        if (
            replayable_templates[message_index].layout.continues
            and message_index - 1 not in replayable_templates
        ):
            del replayable_templates[message_index]
    return replayable_templates


def prepare_request(
    api: Api, agent: Agent, store: Store | None, model: str | None
) -> tuple[Request, Json]:
    """Build the request, note it for `record`, and return it with the `model` keyword if given."""
    request = build_request(api, agent, store, model)
    agent.window.last_request = LastRequest(api.name, model, request.checksum)
    return request, {} if model is None else {"model": model}
