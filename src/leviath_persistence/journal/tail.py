"""Classification of a journal's tail: a commit, a torn write, or Leviath's records.

A torn write is either truncated or partly zero-filled. A transaction that is invalid in any other
way was complete once, and has been corrupted since.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from leviath_persistence.errors import InvalidDocument
from leviath_persistence.journal.commit_records import (
    COMMIT_FRAME_BYTES,
    COMMIT_FRAME_PREFIX,
    Commit,
    iterate_commits_before,
)
from leviath_persistence.journal.frames import LENGTH_BYTES, PREAMBLE, STEPS, FrameReader

MACHINE_ID = "leviath-persistence"
"""The `machine_id` in the header of a journal that this package created."""

_OWN_HEADER_PREFIX = b'{"Header":{"identity":{"machine_id":"%b"' % MACHINE_ID.encode()
_BEGIN_RECORD_PREFIX = b'{"SaveOpening":'
_LEVIATH_RESUMED = re.compile(rb'\0{6}..\{"OwnershipChanged"', re.DOTALL)
_ZERO_FILL = bytes(LENGTH_BYTES)
"""A complete journal never contains this: JSON has no NUL, and no record has length 0."""


class JournalTail(NamedTuple):
    last_commit: Commit | None = None
    """The last readable commit. None if Leviath has written since."""
    is_owned_by_leviath: bool = False


def read_journal_tail(frames: FrameReader) -> JournalTail:
    tail = frames.read(max(0, frames.size - COMMIT_FRAME_BYTES), len(COMMIT_FRAME_PREFIX))
    if tail != COMMIT_FRAME_PREFIX and not has_own_header(frames):
        return JournalTail(is_owned_by_leviath=True)
    last = next(iterate_commits_before(frames, frames.size), None)
    if last and last.end == frames.size:
        return JournalTail(last)
    if last and _is_foreign_record_at(frames, last.end, _BEGIN_RECORD_PREFIX):
        return JournalTail(is_owned_by_leviath=True)
    # Leviath may have resumed the run after a torn transaction.
    if frames.search(_LEVIATH_RESUMED, last.end if last else 0, b"Ownership") is not None:
        return JournalTail(is_owned_by_leviath=True)
    return JournalTail(last)


def has_own_header(frames: FrameReader) -> bool:
    """Return whether this package wrote the header. A torn header counts, as it holds no data."""
    has_preamble = PREAMBLE.startswith(frames.read(0, len(PREAMBLE)).rstrip(b"\0"))
    return has_preamble and not _is_foreign_record_at(frames, len(PREAMBLE), _OWN_HEADER_PREFIX)


def _is_foreign_record_at(frames: FrameReader, offset: int, expected_prefix: bytes) -> bool:
    length = int.from_bytes(frames.read(offset, LENGTH_BYTES))
    start = offset + LENGTH_BYTES
    head = frames.read(start, len(expected_prefix))
    is_complete = 0 < length <= frames.size - start and b"\0" not in head[:length]
    return is_complete and head != expected_prefix


def find_next_commit_offset(frames: FrameReader, previous: Commit | None) -> int | None:
    """Return the offset of the commit record after `previous`, or None after a torn write."""
    start = previous.end if previous else len(PREAMBLE)
    has_begin_record = False
    with suppress(InvalidDocument):
        for frame in frames.iterate_frames(start, frames.size):
            if b"\0" in frames.read(frame.start, frame.length):
                return None
            if frame.kind == "SaveOpening":
                has_begin_record = True
            if frame.kind in STEPS:
                has_space = frame.end + COMMIT_FRAME_BYTES <= frames.size
                return frame.end if has_begin_record and has_space else None
    return None


def is_commit_record_torn(frames: FrameReader, record_offset: int) -> bool:
    """Return whether a commit record is zero-filled. A complete one has NULs only in its length."""
    commit_record = frames.read(record_offset, COMMIT_FRAME_BYTES)
    return _ZERO_FILL in commit_record or commit_record.endswith(b"\0")


def find_commit_before_torn_write(frames: FrameReader, last: Commit) -> Commit | None:
    """Return the last complete commit if a power failure left a zero-filled range before `last`."""
    if not last.commit_record.grouped:
        previous = None if last.is_checksum_valid(frames) else _find_previous_commit(frames, last)
        is_torn = previous is not None and find_next_commit_offset(frames, previous) is None
        return previous if is_torn else None

    first_of_group = last
    while first_of_group.commit_record.grouped and (
        previous := _find_previous_commit(frames, first_of_group)
    ):
        first_of_group = previous
    hole_offset = frames.search(
        re.compile(_ZERO_FILL), first_of_group.commit_record.start, _ZERO_FILL
    )
    if hole_offset is None or hole_offset >= last.end:
        return None
    return next(iterate_commits_before(frames, hole_offset), None)


def _find_previous_commit(frames: FrameReader, commit: Commit) -> Commit | None:
    return next(iterate_commits_before(frames, commit.record_offset), None)
