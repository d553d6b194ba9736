"""Matching of model names, to find the turns that the target model produced."""

import re
from collections.abc import Sequence

from leviath_persistence.core.agent import Agent
from leviath_persistence.models.generated import KeptReply

_VERSION = re.compile(r"[-@](?:(?P<date>\d{4}-\d\d-\d\d|\d{8}|\d{4})|latest|0)\Z")
_GEMINI_BEFORE_3 = re.compile(r"gemini-[12]\b", re.IGNORECASE)


def is_same_model(first_name: str, other: str) -> bool:
    """Return whether the names match. An alias matches a dated name, but different dates do not."""
    if first_name == other:
        return True
    first_family, first_date = _split_family_and_date(first_name)
    other_family, other_date = _split_family_and_date(other)
    return first_family == other_family and (
        not first_date or not other_date or first_date == other_date
    )


def _split_family_and_date(name: str) -> tuple[str, str | None]:
    name = name.rpartition("/")[2].lower()  # Gateways prefix the vendor's name.
    version = _VERSION.search(name)
    return (name[: version.start()], version["date"]) if version else (name, None)


class TargetModel:
    """The model that a request is for. The default is the last model that replied."""

    def __init__(
        self, agent: Agent, provider: str, name: str | None, replies: Sequence[KeptReply]
    ) -> None:
        self._agent = agent
        self._provider = provider
        if not name and replies:
            name = replies[-1].asked_model or replies[-1].model
        self._names = set()
        """The model's names. A server may report a name other than the requested one."""
        if name:
            self._names = {
                name,
                *(reply.model for reply in replies if reply.asked_model == name),
            }

    def is_author_of(self, reply: KeptReply) -> bool:
        if reply.asked_model and self._has_name(reply.asked_model):
            return True
        # Version 0.2.0 did not store a turn's model, so use the first model in the ledger.
        author_name = reply.model or self._get_first_called_model()
        return not self._names or not author_name or self._has_name(author_name)

    def may_have_signed_other_calls(self) -> bool:
        """Return whether this model may have signed calls that `record` did not add.

        Such a turn does not name its model, so the run's models are used instead. Only Gemini signs
        its calls, but a gateway may serve it under any name.
        """
        called_models = [use.model for use in self._agent.ledger.stage_models]
        if self._agent.metadata.model:  # A fork has no other record of its source's models.
            called_models.insert(0, self._agent.metadata.model)
        names = self._names or set(called_models[-1:])
        if not names:
            return True
        signers = [name for name in called_models if _is_gemini(name)]
        if not signers:
            signers = [name for name in names if _is_gemini(name)] + called_models[:1]
        return any(is_same_model(signer, name) for signer in signers for name in names)

    def requires_signed_calls(self) -> bool:
        """Gemini 3 and later reject unsigned calls after the last user message."""
        return any(_is_gemini(name) and not _GEMINI_BEFORE_3.search(name) for name in self._names)

    def _has_name(self, name: str) -> bool:
        return any(is_same_model(name, candidate) for candidate in self._names)

    def _get_first_called_model(self) -> str:
        uses = self._agent.ledger.stage_models
        return next((use.model for use in uses if use.provider == self._provider), "")


def _is_gemini(name: str) -> bool:
    return "gemini" in name.lower()
