"""Construction of entries, and their text, token estimate and taint rank."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from pydantic_core import to_json

from leviath_persistence.errors import Fault, InvalidDocument
from leviath_persistence.models.base import build_model
from leviath_persistence.models.frozen import LONE_SURROGATE
from leviath_persistence.models.generated import (
    AssistantTurn,
    EntryKind,
    Part,
    RegionEntrySnapshot,
    TaintLevel,
)
from leviath_persistence.models.generated.keywords import EntryKeywords

Content = str | Sequence[Part | str]

TAINT_RANK = {TaintLevel.PUBLIC: 0, TaintLevel.INTERNAL: 1, TaintLevel.PRIVATE: 2}
"""A higher rank is more sensitive."""

if TYPE_CHECKING:

    class AssistantEntry(RegionEntrySnapshot):
        """Narrows the type of `kind` for type checkers. The class does not exist at run time."""

        kind: AssistantTurn

else:
    AssistantEntry = RegionEntrySnapshot


def encode_utf8(text: str, name: str) -> bytes:
    try:
        return str.encode(text)
    except UnicodeEncodeError:
        cause = LONE_SURROGATE
    except TypeError:
        cause = f"expected a string, got {type(text).__name__}"
    raise InvalidDocument(name, Fault("", cause))


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which occur in file names and which UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def entry_text(entry: RegionEntrySnapshot) -> str:
    """Return the entry as plain text, with each blob replaced by its stand-in."""
    if isinstance(entry.content, str):
        return entry.content
    chunks: list[str] = []
    for part in entry.content:
        chunk = part.body if isinstance(part.body, str) else part.body.stand_in
        if not chunk:
            continue
        if chunks and not chunks[-1].endswith("\n"):
            chunks.append("\n")
        chunks.append(chunk)
    return "".join(chunks)


def estimate_tokens(text: str) -> int:
    """Return Leviath's token estimate: the UTF-8 size of `text` divided by 4, rounded up."""
    return _estimate_tokens_from_size(len(encode_utf8(text, "content")))


def _estimate_tokens_from_size(size: int) -> int:
    return (size + 3) // 4


def create_entry(
    content: Content,
    kind: EntryKind,
    tokens: int | None = None,
    **entry_keywords: Unpack[EntryKeywords],
) -> RegionEntrySnapshot:
    """Create an entry. If `tokens` is None, estimate it from the text and the tool calls."""
    body: Any = content
    if isinstance(content, (list, tuple)):
        body = [_to_part(item) for item in content]
    if tokens is None:
        tokens = _estimate_entry_tokens(body, kind)
    return build_model(
        RegionEntrySnapshot, None, dict(content=body, tokens=tokens, kind=kind, **entry_keywords)
    )


def _to_part(item: Part | str) -> Part:
    return Part(mime_type="text/plain", body=item) if isinstance(item, str) else item


def _estimate_entry_tokens(body: str | Sequence[Part], kind: EntryKind) -> int:
    text = (
        body if isinstance(body, str) else entry_text(RegionEntrySnapshot(content=body, tokens=0))
    )
    calls = kind.tool_calls if isinstance(kind, AssistantTurn) else ()
    argument_bytes = sum(len(to_json(call.arguments)) for call in calls)
    return estimate_tokens(text) + _estimate_tokens_from_size(argument_bytes)
