"""Framing: locating the records of a journal without parsing them.

Leviath's records have no checksums, so only their structure shows corruption. An invalid record at
the end of the file is a torn or unfinished write. An invalid record followed by more records is
corruption, and skipping it could produce a window that the run never had.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple, Protocol

from pydantic_core import from_json

from leviath_persistence.codec.load import Document
from leviath_persistence.errors import Fault, InvalidDocument, UnsupportedFormat, check_size
from leviath_persistence.models.frozen import MAX_NESTING
from leviath_persistence.models.generated import JournalRecord

PREAMBLE = b"LVR1\x00\x01"

IS_STEP = {
    "Header": False,
    "ContextCheckpoint": True,
    "Progress": True,
    "Checkpoint": True,
    "ContextDiff": True,
    "StatusChanged": False,
    "InferenceUsage": False,
    "ToolBatch": False,
    "ToolCallDone": False,
    "SaveOpening": False,
    "SaveSplice": True,
    "SaveSeal": False,
}
"""Whether each record kind is a step, which sets the window. `replay.py` applies steps."""
STEPS = frozenset(kind for kind, is_step in IS_STEP.items() if is_step)

LENGTH_BYTES = 8
_HEAD_BYTES = LENGTH_BYTES + 40
_SEARCH_BYTES = 1024 * 1024
_KIND = re.compile(rb'\s*\{\s*"([^"]*)"\s*:')
_ANY_FRAME = re.compile(rb'\0{4}.{4}\{\s{0,8}"', re.DOTALL)  # JSON never contains NUL.
_KNOWN_KINDS = {kind.encode() for kind in IS_STEP}
_ALL_BUT_BRACKETS_AND_QUOTES = bytes(set(range(256)) - set(b'[{]}"'))
_RECORD = Document[JournalRecord]("run.lvr", JournalRecord)


class Frame(NamedTuple):
    """The kind, byte offset and length of a known record."""

    kind: str
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


def frame_record(record: bytes) -> bytes:
    return len(record).to_bytes(LENGTH_BYTES) + record


def is_too_deep_for_leviath(record: bytes) -> bool:
    """Return whether `record` exceeds Leviath's nesting limit, counting its own wrapper levels."""
    if record.count(b"[") + record.count(b"{") <= MAX_NESTING:
        return False
    without_escapes = record.replace(b"\\\\", b"").replace(b'\\"', b"")
    delimiters = without_escapes.translate(None, _ALL_BUT_BRACKETS_AND_QUOTES)
    outside_strings = b"".join(delimiters.split(b'"')[::2])
    depths = accumulate([1 if bracket in b"[{" else -1 for bracket in outside_strings])
    return max(depths) > MAX_NESTING


class JournalFile(Protocol):
    def seek(self, offset: int, /) -> object: ...

    def read(self, size: int, /) -> bytes: ...


class FrameReader:
    """Reads the first `size` bytes of a journal, and rejects records over `max_record_bytes`."""

    def __init__(self, file: JournalFile, size: int, source: str, max_record_bytes: int) -> None:
        self.size = size
        self._file = file
        self._source = source
        self._max_record_bytes = max_record_bytes

    def check_preamble(self) -> None:
        preamble = self.read(0, len(PREAMBLE))
        if not PREAMBLE.startswith(preamble):
            raise UnsupportedFormat(
                f"{self._source} starts with {preamble!r}; expected LVR1, version 1"
            )

    def __iter__(self) -> Iterator[Frame]:
        return self.iterate_frames(len(PREAMBLE), self.size)

    def iterate_frames(self, offset: int, size: int) -> Iterator[Frame]:
        """Yield the frames from `offset` on, treating `size` as the end of the file."""
        skipped_kinds: set[bytes] = set()
        while offset + LENGTH_BYTES < size:
            self._file.seek(offset)
            head = self._file.read(_HEAD_BYTES)
            start = offset + LENGTH_BYTES
            length = int.from_bytes(head[:LENGTH_BYTES])
            offset = start + length
            match = _KIND.match(head, LENGTH_BYTES, LENGTH_BYTES + min(length, _HEAD_BYTES))

            # A crash can leave the last bytes zero-filled.
            is_complete = offset < size or (offset == size and self.read(offset - 1, 1) != b"\0")
            is_record = is_complete and (match or self._is_json(start, length))
            if not is_record:
                if self._has_frame_after(start):
                    raise self.build_corruption_error(
                        start, "is not a valid record, but more records follow"
                    )
                return
            if match is None:
                continue
            kind = match[1]
            if kind in _KNOWN_KINDS:
                yield Frame(kind.decode(), start, length)
            elif kind not in skipped_kinds:
                if any(_is_corrupt_tag(kind, known_kind) for known_kind in _KNOWN_KINDS):
                    raise self.build_corruption_error(start, "has a corrupt record tag")
                skipped_kinds.add(kind)

    def read_record(self, frame: Frame) -> bytes:
        check_size(frame.length, self._max_record_bytes, self._format_location(frame.start))
        return self.read(frame.start, frame.length)

    def parse(self, frame: Frame) -> JournalRecord:
        return _RECORD.load(self.read_record(frame), self._format_location(frame.start))

    def parse_records(self, frames: Iterable[Frame]) -> Iterator[JournalRecord]:
        """Parse and yield each frame, stopping at a torn write."""
        for frame in frames:
            record = self.parse_complete_record(frame)
            if record is None:
                return
            yield record

    def parse_complete_record(self, frame: Frame) -> JournalRecord | None:
        """Parse `frame`, or return None if it is a torn write."""
        try:
            record = self.parse(frame)
        except InvalidDocument:
            if self._is_truncated(frame):
                return None
            raise
        if not any(vars(record).values()):
            raise self.build_corruption_error(frame.start, "is empty")
        return record

    def _is_truncated(self, frame: Frame) -> bool:
        """Return whether an unparsable record is the zero-filled tail that a crash left."""
        return b"\0" in self.read_record(frame) and not self._has_frame_after(frame.start)

    def read(self, start: int, length: int) -> bytes:
        self._file.seek(start)
        return self._file.read(max(0, min(length, self.size - start)))

    def rfind(self, pattern: bytes, end: int, first_chunk_bytes: int) -> int:
        """Return the offset of the last `pattern` that starts before `end`, or -1."""
        chunk_bytes = first_chunk_bytes
        while end > 0:
            start = max(0, end - chunk_bytes)
            match_offset = self.read(start, end - start + len(pattern) - 1).rfind(pattern)
            if match_offset >= 0:
                return start + match_offset
            end = start
            chunk_bytes = min(8 * chunk_bytes, _SEARCH_BYTES)
        return -1

    def _is_json(self, start: int, length: int) -> bool:
        with suppress(ValueError):
            from_json(self.read_record(Frame("", start, length)))
            return True
        return False

    def search(self, pattern: re.Pattern[bytes], start: int, required_bytes: bytes) -> int | None:
        """Return the offset of the first match at or after `start`, reading in bounded chunks.

        A match is at most 48 bytes long and contains `required_bytes`, which is faster to find.
        """
        for offset in range(start, self.size, _SEARCH_BYTES):
            chunk = self.read(offset, _SEARCH_BYTES + _HEAD_BYTES)
            if required_bytes in chunk and (match := pattern.search(chunk)):
                return offset + match.start()
        return None

    def _has_frame_after(self, start: int) -> bool:
        return self.search(_ANY_FRAME, start, b"{") is not None

    def _format_location(self, start: int) -> str:
        return f"{self._source} at byte {start - LENGTH_BYTES}"

    def build_corruption_error(self, start: int, cause: str) -> InvalidDocument:
        return InvalidDocument(self._format_location(start), Fault("", cause))


def _is_corrupt_tag(kind: bytes, known_kind: bytes) -> bool:
    """A tag that differs from a known one in exactly one byte is corrupt, and not a new kind."""
    return (
        len(kind) == len(known_kind)
        and sum(a != b for a, b in zip(kind, known_kind, strict=True)) == 1
    )
