"""The components for a run's outcome: its flags and its answer."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict

from leviath_persistence.core.keys import (
    NOT_SAVED,
    SAVED_AS_A_FILE,
    get_constructor_arguments,
    get_values_by_key,
)
from leviath_persistence.core.status import STOPPED_STATUSES, AgentStatus
from leviath_persistence.core.text import encode_utf8
from leviath_persistence.models.base import build_model
from leviath_persistence.models.generated import Artifact, FinalOutputDescriptor, RunFlags

MAX_LISTED_FILES = 200
MAX_ANSWER_BYTES = 256 * 1024


class RunOutcomeFlags(RunFlags):
    """A mutable `RunFlags`. Assignments such as `flags.searches_run += 1` are validated."""

    model_config = ConfigDict(frozen=False)

    if not TYPE_CHECKING:  # With `__setattr__`, type checkers accept any attribute name.
        __hash__ = None

        def __setattr__(self, name: str, value: Any) -> None:
            validated = self.model_copy(update={name: value})
            super().__setattr__(name, getattr(validated, name))

    def record_modification(self, path: str) -> None:
        """Count a successful modifying tool call, and list `path`, up to 200 distinct paths."""
        if path not in self.modified_files and len(self.modified_files) < MAX_LISTED_FILES:
            self.modified_files = (*self.modified_files, path)
        self.modified_file_count += 1


class _TruncatedText(str):
    """Marks a string as truncated.

    The marker is on the string because `dataclasses.replace` copies `content` but not `truncated`.
    """


@dataclass(slots=True)
class FinalOutput:
    """A run's answer. `content` is truncated to 256 KiB at a character boundary.

    `truncated` is True if the original content was longer.
    """

    content: str = field(metadata=SAVED_AS_A_FILE)
    stage: str
    submitted_at: int
    format: str | None = None
    artifacts: Sequence[Artifact | str] = ()
    _: KW_ONLY
    truncated: bool = field(init=False)
    origin: FinalOutputDescriptor | None = field(
        default=None, repr=False, compare=False, metadata=NOT_SAVED
    )
    """The restored descriptor. It supplies the keys that no field holds."""

    def __post_init__(self) -> None:
        self.artifacts = self.describe().artifacts  # This also validates the other fields.

    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "content":
                encoded_content = encode_utf8(value, name)
                if len(encoded_content) > MAX_ANSWER_BYTES:
                    # `errors` only drops the bytes of a character that the truncation splits.
                    value = _TruncatedText(
                        encoded_content[:MAX_ANSWER_BYTES].decode(errors="ignore")
                    )
                self.truncated = type(value) is _TruncatedText
            object.__setattr__(self, name, value)

    @property
    def bytes(self) -> int:
        return len(self.content.encode())

    def describe(self) -> FinalOutputDescriptor:
        """Return the answer's descriptor for `meta.json`."""
        keys = get_values_by_key(FinalOutput, self) | {"bytes": self.bytes}
        return build_model(FinalOutputDescriptor, self.origin, keys)


def restore_answer(
    descriptor: FinalOutputDescriptor | None, text: str | None
) -> FinalOutput | None:
    if descriptor is None or text is None:
        return None
    keywords = get_constructor_arguments(descriptor, FinalOutput, origin=descriptor)
    is_truncated = keywords.pop("truncated")
    return FinalOutput(_TruncatedText(text) if is_truncated else text, **keywords)


def is_empty_output(status: AgentStatus, flags: RunFlags) -> bool:
    """Return whether a run with output tools stopped with no modified file and no answer."""
    has_output = flags.modified_file_count > 0 or flags.produced_output
    return AgentStatus(status) in STOPPED_STATUSES and not has_output and not flags.no_output_tools
