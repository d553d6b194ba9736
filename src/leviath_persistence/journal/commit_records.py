"""Commit records (`Seal`), which end each transaction in a journal.

A commit record has a fixed size, so the last one is normally at the end of the file, and each gives
the offset of the previous one. A frame's length prefix contains NUL bytes and JSON does not, so no
text can be mistaken for a commit record.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import NamedTuple
from zlib import crc32

from leviath_persistence.codec.dump import to_json
from leviath_persistence.codec.load import META_FILE, VIEWS
from leviath_persistence.core.change_tracking.lineage import SnapshotId
from leviath_persistence.errors import InvalidDocument
from leviath_persistence.journal.frames import (
    LENGTH_BYTES,
    PREAMBLE,
    Frame,
    FrameReader,
    frame_record,
)
from leviath_persistence.models.generated import Seal

_COMMIT_RECORD_BYTES = 376
COMMIT_FRAME_BYTES = LENGTH_BYTES + _COMMIT_RECORD_BYTES
COMMIT_FRAME_PREFIX = _COMMIT_RECORD_BYTES.to_bytes(LENGTH_BYTES) + b'{"SaveSeal":'

_UPDATED_AT = re.compile(rb'\n  "updated_at": -?[0-9]+')


def compute_checksum(data: bytes) -> int:
    return len(data) << 32 | crc32(data)


def compute_view_checksum(name: str, data: bytes) -> int:
    """For `meta.json`, exclude `updated_at`, so that a heartbeat does not change the checksum."""
    if name == META_FILE:
        return compute_checksum(_UPDATED_AT.sub(b"", data, 1))
    return compute_checksum(data)


def compute_view_checksums(files: Mapping[str, bytes]) -> dict[str, int]:
    return {name: compute_view_checksum(name, data) for name, data in files.items()}


def compute_short_id(*values: object) -> str:
    return blake2b(repr(values).encode(), digest_size=8).hexdigest()


def compute_content_hash(checksums: Mapping[str, int]) -> str:
    """Return a hash of the views, which identifies the state of a run with no commit record."""
    return compute_short_id(sorted(checksums.items()))


def encode_commit_frame(commit_record: Seal) -> bytes:
    return frame_record((b'{"SaveSeal":%b}' % to_json(commit_record)).ljust(_COMMIT_RECORD_BYTES))


def is_commit_of_meta(tail: bytes, meta_json: bytes) -> bool:
    """Return whether the journal's `tail` commits `meta_json`, without parsing either."""
    expected_member = b'"%b":%d}' % (
        META_FILE.encode(),
        compute_view_checksum(META_FILE, meta_json),
    )
    return tail.startswith(COMMIT_FRAME_PREFIX) and expected_member in tail


class Commit(NamedTuple):
    """A committed transaction. It spans the offsets from `commit_record.start` to `end`."""

    commit_record: Seal
    end: int

    @property
    def snapshot_id(self) -> SnapshotId:
        return SnapshotId(self.commit_record.writer, self.commit_record.number)

    @property
    def record_offset(self) -> int:
        return self.end - COMMIT_FRAME_BYTES

    def is_checksum_valid(self, frames: FrameReader) -> bool:
        length = self.record_offset - self.commit_record.start
        return (
            length > 0
            and compute_checksum(frames.read(self.commit_record.start, length))
            == self.commit_record.checksum
        )

    def find_frames(self, frames: FrameReader, kind: str) -> Iterator[Frame]:
        return (
            frame
            for frame in frames.iterate_frames(self.commit_record.start, self.end)
            if frame.kind == kind
        )


def iterate_commits_before(frames: FrameReader, end: int) -> Iterator[Commit]:
    """Yield the commits whose records start before `end`, newest first. Skip corrupt records."""
    while True:
        record_offset = frames.rfind(COMMIT_FRAME_PREFIX, end, COMMIT_FRAME_BYTES)
        if record_offset < 0:
            return
        end = record_offset
        commit_record = _read_commit_record(frames, record_offset)
        if commit_record is not None:
            yield Commit(commit_record, record_offset + COMMIT_FRAME_BYTES)
            # `start` may be corrupt, so skip to it only if a commit record ends there.
            if commit_record.start < record_offset and _has_commit_ending_at(
                frames, commit_record.start
            ):
                end = commit_record.start - COMMIT_FRAME_BYTES + 1


def _read_commit_record(frames: FrameReader, offset: int) -> Seal | None:
    frame = Frame("SaveSeal", offset + LENGTH_BYTES, _COMMIT_RECORD_BYTES)
    if frame.end <= frames.size:
        with suppress(InvalidDocument):
            commit_record = frames.parse(frame).save_seal
            if (
                commit_record
                and META_FILE in commit_record.views
                and all(name in VIEWS for name in commit_record.views)
            ):
                return commit_record
    return None


def _has_commit_ending_at(frames: FrameReader, end: int) -> bool:
    start = end - COMMIT_FRAME_BYTES
    return (
        start >= len(PREAMBLE)
        and frames.read(start, len(COMMIT_FRAME_PREFIX)) == COMMIT_FRAME_PREFIX
    )


def verify_frames(
    frames: FrameReader, selected_frames: Iterable[Frame]
) -> Iterator[tuple[Frame, Seal | None]]:
    """Yield each frame with its transaction's commit record, after verifying the checksum.

    The commit record is None for Leviath's records, and for a torn transaction that precedes them.
    """
    uncommitted_frames: list[Frame] = []
    for frame in selected_frames:
        if frame.kind == "SaveSeal":
            commit_record = frames.parse(frame).save_seal
            if not (commit_record and Commit(commit_record, frame.end).is_checksum_valid(frames)):
                raise frames.build_corruption_error(
                    frame.start, "has a checksum that does not match its transaction"
                )
            for buffered_frame in uncommitted_frames:
                yield buffered_frame, commit_record
            uncommitted_frames.clear()
        elif uncommitted_frames or frame.kind == "SaveOpening":
            uncommitted_frames.append(frame)
        else:
            yield frame, None
    for buffered_frame in uncommitted_frames:
        yield buffered_frame, None
